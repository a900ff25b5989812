# A study on your own pairs. Paths start from this file's folder, so put your pairs.tsv beside it.
#   ablations data --config examples/own_corpus.yaml
#   ablations sweep heads --config examples/own_corpus.yaml
extends: quick
data:
  train: pairs.tsv        # or two aligned files, [train.en, train.fr]; or a list of either
  source: en
  target: fr
  # dev: [dev.en, dev.fr]   without it, a dev set is held out
  # test: test.jsonl
  vocab_size: 4000
