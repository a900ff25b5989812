# Synthetic English-German from a built-in grammar. Needs no download.
extends: multi30k
data:
  corpus: toy
  vocab_size: 1000
  test: false
model:
  d_model: 64
  d_ff: 128
  norm: pre               # in so few steps, post-norm collapses for some seeds
train:
  steps: 450
  batch_tokens: 500
  warmup: 150
  lr_scale: 0.8
  eval_every: 225
