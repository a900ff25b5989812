# What has come since the paper, each added to base by itself.
design: add_one
changes:
  pre-norm: {model.norm: pre}
  RMSNorm: {model.norm_type: rms}
  SwiGLU: {model.activation: swiglu, match: {params: model.d_ff}}  # at base's parameters
  rotary: {model.positions: rotary}
  ALiBi: {model.positions: alibi}
  relative positions: {model.positions: relative}
  grouped queries: {model.kv_heads: x1/4}
  untied embeddings: {model.tie: none}
  deep encoder: {model.encoder_layers: x4/3, model.decoder_layers: x2/3}
  Muon: {train.optimizer: muon}
