# Warner et al. (2024): the whole recipe, with AdamW for its StableAdamW, and its batch ramp in six stairs.
extends: modernbert-base
batch: {global_size: 96}
optimizer:
  lr: 8.0e-4
  schedule: wsd
  warmup: 30518          # 3B tokens, at 96 rows of 1,024
  decay: 10596           # the last 50B tokens, at 576 rows of 8,192
  decay_shape: one_minus_sqrt
  final_lr_ratio: 0.001
train: {tokens: 2019B}
phases:
  - {after_tokens: 3B, batch: {global_size: 384}}
  - {after_tokens: 8B, batch: {global_size: 768}}
  - {after_tokens: 17B, batch: {global_size: 1536}}
  - {after_tokens: 25B, batch: {global_size: 2304}}
  - {after_tokens: 36B, batch: {global_size: 3456}}
  - {after_tokens: 50B, batch: {global_size: 4608}}
  - after_tokens: 1719B  # long rows, a lower rate, and a slower rotation in the global layers
    data: {seq_len: 8192}
    batch: {global_size: 576}
    optimizer: {lr: 3.0e-4}
    model: {rope_base: 160000}
