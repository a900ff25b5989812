# Table 3 (D): residual and embedding dropout.
name: dropout
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.dropout:
    values: [0.0, 0.1, 0.2]
