# The shape that the benchmarks time.
model: {family: xlnet, layers: 4, width: 256, heads: 4, ffn: 1024, dropout: 0.1}
data: {seq_len: 512}
batch: {global_size: 4}
optimizer: {lr: 1.0e-3}
