# Yang et al. (2019), but with the exact GELU, as in transformers, for their tanh form. Needs 8 GPUs of 80 GB.
model: {family: xlnet, layers: 24, width: 1024, heads: 16, ffn: 4096, dropout: 0.1}
data: {seq_len: 512}
batch: {global_size: 8192}
optimizer: {lr: 4.0e-4, warmup: 40000, schedule: linear, eps: 1.0e-6}
train: {steps: 500000, valid_every: 2000, precision: bf16}
checkpoint: {every: 1000}
