# The paper's base model on WMT14 English-German: 12 hours on eight P100s.
# Every key is listed here, at its default.
seed: 1
data:
  corpus: wmt14           # or multi30k, toy; null beside your own files
  train: null             # two aligned files, [a.en, a.de], or one file of pairs, or a list of those
  dev: null               # likewise; null is the corpus's own, or else is held out of train
  dev_sets: null          # multi30k's val, test2017, mscoco and test2018, or some; null is val
  test: true              # also score the test set as a run ends; or its files
  source: en
  target: de              # multi30k also has fr
  columns: null           # this and the next four say how to read your files; null finds out
  header: null
  delimiter: null
  quoted: null
  encoding: null
  check: null             # false accepts pairs that seem swapped, in other languages, or no text
  dev_size: null          # pairs to hold out; null is 1,000, or a tenth of a small corpus
  tokenizer: null         # sacreBLEU's; null goes by the target language
  vocab_size: 37000       # joint BPE pieces
  subwords: null          # an existing SentencePiece model, which decides vocab_size
  max_length: 256         # training pairs with a side of more pieces are dropped
  max_ratio: null         # and those with one side over this many times the other
  train_fraction: 1.0     # a seeded share of the training pairs, for pilots
  concat: 1               # joins this many pairs into one
model:
  layers: 6               # N
  d_model: 512
  d_ff: 2048
  heads: 8
  d_k: null               # null: d_model / heads
  d_v: null
  dropout: 0.1
  attention_dropout: 0.0  # on the attention weights
  positions: sinusoidal   # or learned, rotary, alibi, relative, none
  window: null            # r; null is unrestricted
  window_in: both         # or encoder, decoder
  norm: post              # or pre
  output_gain: 1.0        # scales the Xavier start of each sub-layer's last projection
  encoder_layer: attention  # or lstm, gru, one of those named below, or module:Class
  kernel: 3               # conv, conv_dilated
  rank: 8                 # linformer
  chunk: 4                # reformer
  hashes: 2               # reformer
  span: 5                 # longformer
  global_tokens: 1        # longformer
  stride: null            # sparse; null is the root of a sentence's length
  activation: relu        # or gelu, swiglu, geglu
  norm_type: layer        # or rms, module:Class
  qk_norm: false          # normalises each head's queries and keys
  bias: true
  kv_heads: null          # a divisor of heads, for grouped queries
  max_relative: 16        # relative positions are clipped here
  tie: all                # or decoder, none: which embeddings share a matrix
  encoder_layers: null    # null: layers
  decoder_layers: null
  feed_forward: null      # or module:Class
  attention: null         # or module:Class
train:
  steps: 100000
  batch_tokens: 25000     # real target tokens a step
  warmup: 4000
  lr_scale: 1.0
  cooldown: 0.0           # last share of the steps, in which the learning rate falls linearly to 0
  label_smoothing: 0.1
  clip_norm: null         # the most that a gradient's norm may be
  weight_decay: 0.0       # decoupled, as in AdamW; on matrices alone
  precision: auto         # or fp32, bf16
  eval_every: 1500
  average_last: 1         # Table 3 has no checkpoint averaging
  optimizer: adam         # or muon, module:Class
  beta1: 0.9
  beta2: 0.98
  eps: 1e-9
  peak_lr: null           # null: equation 3's, times lr_scale
  schedule: inverse_sqrt  # or cosine, constant
  loss: null              # or module:Class
decode:
  beam: 4
  alpha: 0.6
  max_extra: 50
  min_length: 0           # pieces; 1 forbids a blank translation
