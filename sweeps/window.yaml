# Self-attention restricted to r positions (section 4). The paper has no scores for it.
name: window
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.window:
    values: [3, 5, 9, 17, null]
