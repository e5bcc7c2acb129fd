# Dong et al. (2019), who start from cased BERT: add model.init_from.
model: {family: unilm, layers: 12, width: 768, heads: 12, ffn: 3072, dropout: 0.1}
data: {seq_len: 512}
batch: {global_size: 330}
optimizer: {lr: 3.0e-5, warmup: 40000, schedule: linear, eps: 1.0e-6}
train: {steps: 770000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
