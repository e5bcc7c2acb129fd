# For trying things: llama-tiny's shape, with 8 experts of about half its feed-forward size.
model: {family: llama, layers: 4, width: 64, heads: 4, kv_heads: 2, ffn: 88, experts: 8, experts_per_token: 2, dropout: 0.0, init_std: 0.08}
data: {seq_len: 64, vocab_size: 2048}
batch: {global_size: 16}
optimizer: {lr: 3.0e-3, warmup: 50, betas: [0.9, 0.95]}
