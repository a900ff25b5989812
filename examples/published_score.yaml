# The recipe of Wu et al. (2021), "Good for Misconceived Reasons", whose text-only model has 41.02 BLEU
# on Multi30k's test2016 with fairseq. It checks this trainer against theirs, in some hours on a CPU.
# Copy the folder data/task1/tok of github.com/multi30k/dataset beside this file, and then:
#   ablations train --config examples/published_score.yaml
#   ablations table --study published_score --split test --columns params,score
extends: paper
data:
  corpus: null
  train: [tok/train.lc.norm.tok.en, tok/train.lc.norm.tok.de]
  dev: [tok/val.lc.norm.tok.en, tok/val.lc.norm.tok.de]
  test: [tok/test_2016_flickr.lc.norm.tok.en, tok/test_2016_flickr.lc.norm.tok.de]
  tokenizer: none         # the text is lower-cased and tokenised already
  vocab_size: 10000
model:
  layers: 4
  d_model: 128
  d_ff: 256
  heads: 4
  dropout: 0.3
train:
  steps: 8000
  batch_tokens: 6900      # the real target tokens in two batches of 4,096 with their padding
  warmup: 2000
  peak_lr: 0.005
  eval_every: 64          # one pass over the corpus
  average_last: 10
  precision: fp32
decode:
  beam: 5
  alpha: 1.0              # fairseq divides by the length itself, which this comes nearest to
  min_length: 1
