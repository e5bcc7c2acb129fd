# The quickest way found to a small decoder's held-out loss. docs/study.md says what each choice gives.
model: {family: llama, layers: 4, width: 128, heads: 2, ffn: 344, tied: false, rope_base: 200, dropout: 0.0,
        init_std: 0.03}
data: {seq_len: 64, vocab_size: 4096}
batch: {global_size: 32}
optimizer:
  name: muon
  lr: 1.2e-2
  lr_scale: {embedding: 15, output: 0.5}
  muon_momentum: 0.9
  muon_precision: bf16
  betas: [0.9, 0.99]
  weight_decay: 0.02
  warmup: 10
  schedule: wsd
  decay: 0.8
train: {steps: 1150}
