# All of Warner et al. (2024), but with clipped AdamW for StableAdamW, a batch ramp of five stairs, and the same data throughout.
extends: modernbert-base
batch: {global_size: 768}
optimizer:
  lr: 8.0e-4
  schedule: wsd
  warmup: 3815           # 3B tokens, at 768 rows of 1,024
  decay: 10596           # the last 50B tokens, at 576 rows of 8,192
  decay_shape: one_minus_sqrt
  final_lr_ratio: 0.001
train: {tokens: 2019B}
phases:                  # Each stair has the same number of steps.
  - {after_tokens: 3333M, batch: {global_size: 1536}}
  - {after_tokens: 10B, batch: {global_size: 2304}}
  - {after_tokens: 20B, batch: {global_size: 3072}}
  - {after_tokens: 33333M, batch: {global_size: 3840}}
  - {after_tokens: 50B, batch: {global_size: 4608}}
  - after_tokens: 1719B  # long rows, a lower rate, and a slower rotation in the global layers
    data: {seq_len: 8192}
    batch: {global_size: 576}
    optimizer: {lr: 3.0e-4, weight_decay: 0.0333}  # still 1e-5 of a weight in a step
    model: {rope_base: 160000}
