method: grid
parameters:
  change: {values: [{model.heads: 1}, {train.lr_scale: 1e30}]}
