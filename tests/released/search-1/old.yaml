# The pairs are synthetic, from the toy grammar.
data: {train: pairs.tsv, vocab_size: 100}
model: {layers: 1, d_model: 16, d_ff: 16, heads: 2}
train: {steps: 150, batch_tokens: 200, warmup: 50, eval_every: 75}
decode: {beam: 2, max_extra: 5}
