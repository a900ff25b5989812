# Table 3 (E): learned positions in place of sinusoids. A third choice is "none".
name: positions
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.positions:
    values: [sinusoidal, learned]
