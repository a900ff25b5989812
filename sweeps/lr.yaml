# The learning rate, as ratios to the base's. If another value wins, the base is mistuned.
name: lr
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  train.lr_scale:
    values: [x1/4, x1/2, x1, x2, x4]
