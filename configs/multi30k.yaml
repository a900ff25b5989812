# The paper's model at a quarter of the width and half the depth, on Multi30k.
extends: paper
data:
  corpus: multi30k
  dev_sets: [val, test2017, mscoco, test2018]  # 3,546 sentences; test2016 is the test set
  vocab_size: 4000
model:
  layers: 3
  d_model: 128
  d_ff: 512
  output_gain: 0.5        # post-norm layers that start near the identity stand a short warm-up
train:
  steps: 3000
  batch_tokens: 1000
  warmup: 400
  lr_scale: 0.6
  cooldown: 0.4           # without it, short runs differ more by seed than by variant
  eval_every: 500
decode:
  min_length: 1           # blank translations would be most of the noise between seeds
