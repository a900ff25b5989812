data: {corpus: toy, vocab_size: 100, test: false}
model: {layers: 1, d_model: 16, d_ff: 16, heads: 2, positions: learned}
train: {steps: 100, batch_tokens: 200, warmup: 20, eval_every: 50}
decode: {beam: 2, max_extra: 5}
