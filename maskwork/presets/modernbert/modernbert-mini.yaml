# The shape of the benchmark.
model: {family: modernbert, layers: 4, width: 256, heads: 4, ffn: 384, dropout: 0.0, vocab_size: 32000}
data: {seq_len: 512}
batch: {global_size: 8}
optimizer: {lr: 5.0e-4, warmup: 100, betas: [0.9, 0.98]}
objective: {name: masked_lm, mask_rate: 0.3, valid_mask_rate: 0.15}
