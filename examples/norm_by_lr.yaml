# Was a row merely mistuned? Cross its factor with the learning rate, and compare each at its best.
#   ablations sweep examples/norm_by_lr.yaml
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.norm:
    values: [post, pre]
  train.lr_scale:
    values: [x1/2, x1, x2]
