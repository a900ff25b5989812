# Other layers in place of the encoder's self-attention (section 4). The paper has no scores for
# them. `ablations complexity` measures what each one costs.
name: layer_types
method: grid
metric: {name: dev/bleu, goal: maximize}
command: [ablations, trial, "${args_json}"]
parameters:
  model.encoder_layer:
    values: [attention, lstm, gru, conv, conv_dilated, linformer, reformer, longformer, sparse]
