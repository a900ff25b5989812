# From the paper's model to today's. Each rung keeps the changes above it, and is judged against them.
design: ladder
changes:
  pre-norm: {model.norm: pre}
  RMSNorm: {model.norm_type: rms}
  SwiGLU: {model.activation: swiglu, match: {params: model.d_ff}}  # at base's parameters
  rotary: {model.positions: rotary}
  no biases: {model.bias: false}
  grouped queries: {model.kv_heads: x1/4}
  QK-norm: {model.qk_norm: true}
  Muon: {train.optimizer: muon}
