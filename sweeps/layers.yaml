# Table 3 (C): depth. On the paper's base of 6 these are 2, 4, 6 and 8.
name: layers
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.layers:
    values: [x1/3, x2/3, x1, x4/3]
