# The window sweep with blank translations forbidden. It reuses that sweep's weights.
#   ablations sweep window examples/window_no_blanks.yaml
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.window:
    values: [null, 3, 5, 9, 17]
  decode.min_length:
    value: 1
