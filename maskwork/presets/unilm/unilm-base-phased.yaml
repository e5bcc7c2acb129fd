# unilm-base, with its departures, and one more: rows of 128 for 90% of the steps, as Devlin et al. (2019) trained BERT.
extends: unilm-base
data: {seq_len: 128}
phases:
  - {after_step: 693000, data: {seq_len: 512}}
