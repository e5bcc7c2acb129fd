# Dong et al. (2019), but with BERT-base's shape, 320 rows for 330, and random weights unless model.init_from names a cased BERT.
# The rate is for trained weights, so it holds when you name a BERT in init_from.
model: {family: unilm, init_from: null, layers: 12, width: 768, heads: 12, ffn: 3072, dropout: 0.1}
data: {seq_len: 512, vocab_size: 28996}
batch: {global_size: 320}
optimizer: {lr: 3.0e-5, warmup: 40000, schedule: linear, eps: 1.0e-6}
train: {steps: 770000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
