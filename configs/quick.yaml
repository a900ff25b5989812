# The default: a real table in minutes on a laptop, from models that are far from converged.
extends: multi30k
data:
  test: false
model:
  d_model: 64
  d_ff: 256
  output_gain: 0.35
train:
  steps: 900
  warmup: 300
  lr_scale: 0.75
  cooldown: 0.3
  eval_every: 300
