# Raffel et al. (2020), but with no supervised tasks mixed in, and a warm-up where their rate is flat.
model: {family: t5, layers: 6, width: 512, heads: 8, ffn: 2048, dropout: 0.1}
data: {seq_len: 512, vocab_size: 32128}
batch: {global_size: 2048}
optimizer: {name: adafactor, lr: 1.0e-2, warmup: 10000, schedule: inverse_sqrt, weight_decay: 0, clip: 0, z_loss: 1.0e-4}
train: {steps: 1000000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
