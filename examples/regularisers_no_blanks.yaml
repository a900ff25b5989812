# Base and the rows (D) with blank translations forbidden. It reuses those sweeps' weights.
#   ablations sweep dropout label_smoothing examples/regularisers_no_blanks.yaml
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  regularisers:
    values:
      - {model.dropout: 0.1, train.label_smoothing: 0.1}
      - {model.dropout: 0.0, train.label_smoothing: 0.1}
      - {model.dropout: 0.2, train.label_smoothing: 0.1}
      - {model.dropout: 0.1, train.label_smoothing: 0.0}
      - {model.dropout: 0.1, train.label_smoothing: 0.2}
  decode.min_length:
    value: 1
