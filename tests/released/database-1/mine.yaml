method: random
run_cap: 2
metric: {name: dev/ppl}
parameters: {train.lr_scale: {min: 0.01, max: 0.3}}
