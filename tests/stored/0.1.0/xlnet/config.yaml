out: xlnet
seed: 0
model:
  family: xlnet
  init_from: null
  word_vectors: null
  layers: 2
  width: 4
  heads: 2
  head_size: null
  ffn: 8
  activation: gelu
  norm_eps: 1.0e-12
  init_std: 0.5
  dropout: 0.1
  vocab_size: 400
  memory: 12
  clamp_distance: null
  version: '1.0'
  decoder_layers: null
  buckets: 32
  max_distance: 128
  positions: null
  segments: null
  next_sentence: null
  characters:
    size: 16
    per_word: 50
    filters:
    - - 1
      - 32
    - - 2
      - 32
    - - 3
      - 64
    - - 4
      - 128
    - - 5
      - 256
    - - 6
      - 512
    - - 7
      - 1024
    highways: 2
  cell_clip: 3.0
  projection_clip: 3.0
  skip_connections: true
  negatives: 8192
  head: lm
  labels: []
objective:
  name: permutation
  reuse_len: null
  perm_size: null
  num_predict: null
  mask_alpha: 6.0
  mask_beta: 1.0
  bi_data: true
  pairs: true
data:
  train:
  - path: corpus
    weight: null
    objective: null
    input: null
    target: null
    prefix: ''
  seq_len: 16
  temperature: 1.0
  size_cap: null
  tokenizer: null
  vocab_size: 2048
  storage:
    timeout: 30.0
    retries: 10
    cache: null
    cache_size: 10737418240
batch:
  global_size: 4
  micro_size: null
  recut: false
optimizer:
  name: adamw
  lr: 0.05
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  initial_accumulator: 0.0025
  weight_decay: 0.01
  clip: 1.0
  warmup: 1
  schedule: cosine
  final_lr_ratio: 0.0
  layer_decay: 1.0
  label_smoothing: 0.0
  z_loss: 0.0
train:
  steps: 5
  stop_at: 2
  valid_every: 100
  valid_batches: 1
  precision: fp32
  backend: auto
  time_limit: null
  hang_timeout: 1800.0
  max_skipped: 20
  spike_factor: null
  skip_batches: []
parallel:
  tensor: 1
  pipeline: 1
  split: null
  zero: 1
  offload: false
  sequence: false
  recompute: false
checkpoint:
  every: 100
  keep: 3
  background: true
monitoring:
  host: 127.0.0.1
  port: 0
  tensorboard: false
  profile: []
  log_every: 10.0
task: null
attack: null
harden: null
