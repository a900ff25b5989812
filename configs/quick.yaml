# The default: a real table in minutes on a laptop, from models that are far from converged.
extends: multi30k
data:
  test: false
model:
  d_model: 64
  d_ff: 256
train:
  steps: 800
  warmup: 200
  lr_scale: 0.7
  eval_every: 200
