# Table 3 (A): the number of heads, with h * d_k = h * d_v = d_model.
name: heads
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.heads:
    values: [1, 4, 8, 16, 32]
