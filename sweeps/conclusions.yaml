# One row for each of the paper's seven conclusions: of a conclusion's rows, the one that the paper
# found furthest from base.
name: conclusions
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  change:
    values:
      - model.heads: 8  # base
      - model.heads: 1
      - model.heads: 32
      - model.d_k: x1/4
      - model.layers: x1/3
      - model.dropout: 0.0
      - train.label_smoothing: 0.0
      - model.positions: learned
