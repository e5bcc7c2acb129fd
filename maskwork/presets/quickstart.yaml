# A small XLNet on the language reference that comes with Python.
model: {family: xlnet, layers: 2, width: 128, heads: 4, ffn: 512, dropout: 0.1, init_std: 0.06}
data: {train: builtin:python-reference, seq_len: 64, vocab_size: 2048}
batch: {global_size: 16}
optimizer: {lr: 2.0e-3, warmup: 50}
train: {steps: 1000, valid_every: 200}
checkpoint: {every: 200}
out: runs/quickstart
