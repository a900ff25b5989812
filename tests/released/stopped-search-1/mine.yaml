method: bayes
run_cap: 6
metric: {name: dev/bleu, goal: maximize}
early_terminate: {type: hyperband, min_iter: 1}
parameters:
  train.lr_scale: {distribution: log_uniform_values, min: 0.01, max: 0.3}
  model.norm: {values: [post, pre]}
