# The layer in my_layers.py against base. Run it from the folder that holds that file.
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.encoder_layer:
    values: [attention, "my_layers:GatedMean"]
