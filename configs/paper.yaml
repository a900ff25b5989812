# The paper's base model on WMT14 English-German: 12 hours on eight P100s.
# Every key is listed here, at its default.
seed: 1
data:
  corpus: wmt14           # or multi30k, toy
  source: en
  target: de
  vocab_size: 37000       # joint BPE pieces
  test: true              # also score the corpus's test set as a run ends
model:
  layers: 6               # N
  d_model: 512
  d_ff: 2048
  heads: 8
  d_k: null               # null: d_model / heads
  d_v: null
  dropout: 0.1
  positions: sinusoidal   # or learned, none
  window: null            # r; null is unrestricted
  norm: post              # or pre
  output_gain: 1.0        # scales the Xavier start of each sub-layer's last projection
  encoder_layer: attention
train:
  steps: 100000
  batch_tokens: 25000     # real target tokens a step
  warmup: 4000
  lr_scale: 1.0
  cooldown: 0.0           # last share of the steps, in which the rate falls linearly to 0
  label_smoothing: 0.1
  clip_norm: null         # the most that a gradient's norm may be
  weight_decay: 0.0       # decoupled, as in AdamW; on matrices alone
  precision: auto         # or fp32, bf16
  eval_every: 1500
  average_last: 1         # Table 3 has no checkpoint averaging
decode:
  beam: 4
  alpha: 0.6
  max_extra: 50
