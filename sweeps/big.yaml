# Table 3, last row. Keys that change together share one mapping.
name: big
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  size:
    values:
      - model.d_model: x1  # base; W&B would drop an empty mapping from a run's config
      - model.d_model: x2
        model.d_ff: x2
        model.heads: 16
        model.dropout: 0.3
        train.steps: x3
