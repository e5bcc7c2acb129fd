# Devlin et al. (2019), but with rows of 512 throughout (bert-base-phased follows the paper), and Adam's bias correction.
model: {family: bert, layers: 12, width: 768, heads: 12, ffn: 3072, dropout: 0.1}
data: {seq_len: 512, vocab_size: 30522}
batch: {global_size: 256}
optimizer: {lr: 1.0e-4, warmup: 10000, schedule: linear, eps: 1.0e-6}
train: {steps: 1000000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
objective: {name: masked_lm, next_sentence: true}
