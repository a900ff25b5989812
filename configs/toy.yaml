# Synthetic English-German from a built-in grammar. Needs no download.
extends: quick
data:
  corpus: toy
  vocab_size: 600
train:
  steps: 500
  batch_tokens: 600
  warmup: 150
  lr_scale: 0.5
  eval_every: 250
