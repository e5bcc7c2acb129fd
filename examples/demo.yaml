# What `make demo` trains: a small ModernBERT, on the language reference that comes with Python.
#
#   maskwork train examples/demo.yaml
model: {family: modernbert, layers: 2, width: 128, heads: 4, ffn: 256, window: 8, dropout: 0.0, init_std: 0.04}
data: {train: builtin:python-reference, seq_len: 32, vocab_size: 2048}
batch: {global_size: 32}
optimizer:
  lr: 3.0e-3
  lr_scale: {embedding: 2, output: 10, vectors: 3}
  warmup: 10
  betas: [0.9, 0.98]
  weight_decay: 0.1
  schedule: wsd
  decay: 0.4
train: {steps: 1200, valid_every: 400}
# It learns sooner if it first predicts every next token, and then fills in many blanks.
objective: {name: causal_lm}
phases:
  - {after_step: 150, objective: {name: masked_lm, mask_rate: 0.4, valid_mask_rate: 0.25}}
  - {after_step: 500, objective: {mask_rate: 0.25}}
checkpoint: {every: 400}
out: runs/demo
