# Raffel et al. (2020), but with no supervised tasks mixed in, and a warm-up where their rate is flat. Needs 2 GPUs of 80 GB.
model: {family: t5, layers: 24, width: 1024, heads: 128, head_size: 128, ffn: 65536, dropout: 0.1}
data: {seq_len: 512, vocab_size: 32128}
batch: {global_size: 2048}
optimizer: {name: adafactor, lr: 1.0e-2, warmup: 10000, schedule: inverse_sqrt, weight_decay: 0, clip: 0, z_loss: 1.0e-4}
train: {steps: 1000000, valid_every: 2000, precision: bf16}
checkpoint: {every: 500}
parallel: {zero: 2, recompute: true}
