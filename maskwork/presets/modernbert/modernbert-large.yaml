# The first phase of Warner et al. (2024), but with clipped AdamW for StableAdamW, no batch ramp, and random weights for base's.
model: {family: modernbert, layers: 28, width: 1024, heads: 16, ffn: 2624, dropout: 0.1, rope_base: 10000}
data: {seq_len: 1024, vocab_size: 50368}
batch: {global_size: 4928}
# Their weight decay of 1e-5, and later 1e-6, is not multiplied by the rate, as AdamW's is.
optimizer: {lr: 5.0e-4, warmup: 396, schedule: constant, betas: [0.9, 0.98], eps: 1.0e-6, weight_decay: 0.02}
train: {steps: 340650, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
objective: {name: masked_lm, mask_rate: 0.3, valid_mask_rate: 0.15}
phases:
  - {after_tokens: 900B, optimizer: {lr: 5.0e-5}}
