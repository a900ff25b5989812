extends: toy
data: {vocab_size: 100}
model: {layers: 1, d_model: 8, d_ff: 8, heads: 2}
train: {steps: 120, batch_tokens: 100, warmup: 30, lr_scale: 0.1, eval_every: 40, average_last: 2, precision: fp32}
decode: {beam: 1, max_extra: 0}
