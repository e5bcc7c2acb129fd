# The shape of the benchmark.
model: {family: gpt, layers: 4, width: 256, heads: 4, ffn: 1024, dropout: 0.1, vocab_size: 32000}
data: {seq_len: 512}
batch: {global_size: 8}
optimizer: {lr: 5.0e-4, warmup: 100}
