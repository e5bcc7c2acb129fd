# T5 version 1.1, trained as by Raffel et al. (2020), but with a warm-up where their rate is flat.
model: {family: t5, version: '1.1', layers: 24, width: 1024, heads: 16, ffn: 2816, dropout: 0}
data: {seq_len: 512, vocab_size: 32128}
batch: {global_size: 2048}
optimizer: {name: adafactor, lr: 1.0e-2, warmup: 10000, schedule: inverse_sqrt, weight_decay: 0, clip: 0, z_loss: 1.0e-4}
train: {steps: 1000000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
