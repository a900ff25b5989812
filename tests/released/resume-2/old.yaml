# resume.ckpt is this run, stopped at step 3.
extends: toy
model: {layers: 1, d_model: 4, d_ff: 4, heads: 2, dropout: 0}
train: {steps: 6, batch_tokens: 100, warmup: 3, lr_scale: 0.1, eval_every: 3, average_last: 2}
