# For trying things.
model: {family: t5, layers: 2, width: 64, heads: 4, ffn: 256, dropout: 0.1}
data: {seq_len: 64, vocab_size: 2048}
batch: {global_size: 16}
optimizer: {lr: 2.0e-2, warmup: 50}
