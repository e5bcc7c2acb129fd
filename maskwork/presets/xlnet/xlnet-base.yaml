# The shape and objective of Yang et al. (2019), but with the exact GELU, and BERT's batch, rate, warm-up and steps.
model: {family: xlnet, layers: 12, width: 768, heads: 12, ffn: 3072, dropout: 0.1}
data: {seq_len: 512}
batch: {global_size: 256}
optimizer: {lr: 1.0e-4, warmup: 10000, schedule: linear, eps: 1.0e-6}
train: {steps: 1000000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
