# Table 3 (B): smaller keys, with d_v unchanged. x1/4 is a quarter of the base's value.
name: d_k
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.d_k:
    values: [x1/4, x1/2, x1]
