# A Bayesian search for a better recipe. Each point is trained with every seed.
name: search
method: bayes
metric: {name: dev/bleu, goal: maximize}
run_cap: 20
# early_terminate: {type: hyperband, min_iter: 1}   # drops points that lag at an evaluation
command: [ablations, trial, "${args_json}"]
parameters:
  train.lr_scale: {distribution: log_uniform_values, min: 0.2, max: 1.5}
  train.warmup: {values: [x1/2, x1, x2]}
  train.label_smoothing: {distribution: q_uniform, min: 0.0, max: 0.2, q: 0.05}
  model.dropout: {min: 0.0, max: 0.3}
