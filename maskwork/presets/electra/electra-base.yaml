# Clark et al. (2020), but with Adam's bias correction. The generator has 12 layers of width 256.
model: {family: bert, layers: 12, width: 768, heads: 12, ffn: 3072, dropout: 0.1}
data: {seq_len: 512, vocab_size: 30522}
batch: {global_size: 256}
objective: {name: replaced_tokens}
optimizer: {lr: 2.0e-4, warmup: 10000, schedule: linear, eps: 1.0e-6}
train: {steps: 766000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
