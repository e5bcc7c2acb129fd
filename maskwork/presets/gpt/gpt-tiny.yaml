# For trying things.
model: {family: gpt, layers: 4, width: 64, heads: 4, ffn: 256, dropout: 0.1, init_std: 0.08}
data: {seq_len: 64, vocab_size: 2048}
batch: {global_size: 16}
optimizer: {lr: 3.0e-3, warmup: 50}
