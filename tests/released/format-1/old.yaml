data: {corpus: toy, vocab_size: 300, test: false}
model: {layers: 1, d_model: 16, d_ff: 16, heads: 2, positions: learned}
train: {steps: 300, batch_tokens: 200, warmup: 50, eval_every: 150}
decode: {beam: 2, max_extra: 5}
