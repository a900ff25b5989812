# Table 3 (C): the width of the feed-forward block.
name: d_ff
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.d_ff:
    values: [x1/2, x1, x2]
