# A small Chinese BERT from random weights, which masks whole words. Finding the words needs the `chinese` extra.
#
#   maskwork data prepare chinese-texts/ --out chinese-corpus --vocab-size 8000 --chinese-words
#   maskwork data preview examples/chinese_bert.yaml
#   maskwork train examples/chinese_bert.yaml
#
# Files in GBK or Big5 are read as they are. The size and the length are a starting point.
model: {family: bert, layers: 4, width: 128, heads: 4, ffn: 512, dropout: 0.1, init_std: 0.06}
data: {train: chinese-corpus, seq_len: 16}  # A small BERT learns to use context sooner on short rows.
batch: {global_size: 128}
objective: {name: masked_lm, whole_word: true, mask_rate: 0.2}
optimizer: {lr: 2.0e-3, warmup: 200, schedule: wsd, decay: 0.2}
train: {steps: 6000, valid_every: 500}
checkpoint: {every: 500}
phases:
  - {after_step: 4000, data: {seq_len: 128}, batch: {global_size: 16}}
out: runs/chinese
