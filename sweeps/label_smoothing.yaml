# Table 3 (D): label smoothing, which in the paper hurts perplexity and helps BLEU.
name: label_smoothing
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  train.label_smoothing:
    values: [0.0, 0.1, 0.2]
