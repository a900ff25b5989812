# Table 3 (C): width, with d_ff and the number of heads unchanged.
name: d_model
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.d_model:
    values: [x1/2, x1, x2]
