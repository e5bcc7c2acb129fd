# For trying things. It learns to use context on short rows with many masks, and then goes on with longer ones.
extends: unilm-tiny
model: {layers: 2, width: 128, ffn: 512, init_std: 0.06}
data: {seq_len: 16}
batch: {global_size: 64}
objective: {mask_rate: 0.3}
optimizer: {lr: 2.0e-3, warmup: 300, schedule: wsd, decay: 0.2}
train: {steps: 3600}
phases:
  - {after_step: 2800, data: {seq_len: 32}, batch: {global_size: 32}}
  - {after_step: 3100, data: {seq_len: 64}, batch: {global_size: 16}}
