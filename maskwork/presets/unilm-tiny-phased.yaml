# For trying things. It learns to use context on short rows, and then goes on with longer ones.
extends: unilm-tiny
data: {seq_len: 16}
batch: {global_size: 64}
optimizer: {schedule: wsd, decay: 0.2}
train: {steps: 2000}
phases:
  - {after_step: 1400, data: {seq_len: 32}, batch: {global_size: 32}}
  - {after_step: 1600, data: {seq_len: 64}, batch: {global_size: 16}}
