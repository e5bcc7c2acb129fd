# The shape is SmolLM2's (Allal et al., 2025); the rows' length, initial weights, batch, optimizer, rate, schedule and steps are ours.
model: {family: llama, layers: 30, width: 576, heads: 9, kv_heads: 3, ffn: 1536, rope_base: 100000, dropout: 0.0}
data: {seq_len: 2048, vocab_size: 49152}
batch: {global_size: 512}
optimizer: {lr: 3.0e-3, warmup: 2000, betas: [0.9, 0.95]}
train: {steps: 300000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
