# The shape, rows and batch are GPT-2's (Radford et al., 2019); the optimizer, its rate and schedule, and the steps are ours.
model: {family: gpt, layers: 36, width: 1280, heads: 20, ffn: 5120, dropout: 0.1}
data: {seq_len: 1024, vocab_size: 50257}
batch: {global_size: 512}
optimizer: {lr: 2.5e-4, warmup: 2000}
train: {steps: 300000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
