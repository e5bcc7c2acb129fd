# The shape of the benchmark.
model: {family: t5, layers: 4, width: 256, heads: 4, ffn: 1024, dropout: 0.1, vocab_size: 32000}
data: {seq_len: 512}
batch: {global_size: 8}
optimizer: {lr: 1.0e-2, warmup: 100}
