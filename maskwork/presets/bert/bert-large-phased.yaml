# Devlin et al. (2019): rows of 128 for 90% of the steps, then 512. But with Adam's bias correction.
extends: bert-large
data: {seq_len: 128}
phases:
  - {after_step: 900000, data: {seq_len: 512}}
