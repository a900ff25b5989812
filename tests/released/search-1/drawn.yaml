method: random
metric: {name: dev/ppl}
run_cap: 2
parameters:
  train.lr_scale: {min: 0.5, max: 1.5}
