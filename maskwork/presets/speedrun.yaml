# The quickest way found to a small encoder's held-out loss. docs/study.md says what each choice gives.
model: {family: modernbert, layers: 4, width: 128, heads: 2, ffn: 344, window: 6, global_layers: [3], dropout: 0.0,
        init_std: 0.03}
data: {seq_len: 64, vocab_size: 4096}
batch: {global_size: 32}
optimizer:
  name: muon
  lr: 4.0e-3
  lr_scale: {embedding: 2.5, output: 12, vectors: 3}
  muon_momentum: 0.85
  muon_precision: bf16
  betas: [0.8, 0.99]
  warmup: 5
  schedule: wsd
  decay: 0.45
train: {steps: 720}
# At first every token is a target. If you change the run's length, move the phases in proportion.
objective: {name: causal_lm}
phases:
  - {after_step: 140, objective: {name: masked_lm, mask_rate: 0.5, valid_mask_rate: 0.15}}
  - {after_step: 310, objective: {mask_rate: 0.4}}
  - {after_step: 500, objective: {mask_rate: 0.3}}
  - {after_step: 640, objective: {mask_rate: 0.2}}
