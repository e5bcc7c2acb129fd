# bert-base with short rows first, as Devlin et al. (2019) trained BERT: 128 tokens for 90% of the steps, then 512.
extends: bert-base
data: {seq_len: 128}
phases:
  - {after_step: 900000, data: {seq_len: 512}}
