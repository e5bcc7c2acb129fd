# The shape is Llama 3.2's, without its rotary scaling; the rows' length, initial weights, batch, optimizer, rate, schedule and steps are ours.
model: {family: llama, layers: 16, width: 2048, heads: 32, kv_heads: 8, ffn: 8192, rope_base: 500000, dropout: 0.0}
data: {seq_len: 8192, vocab_size: 128256}
batch: {global_size: 256}
optimizer: {lr: 4.0e-4, warmup: 2000, betas: [0.9, 0.95], weight_decay: 0.1, final_lr_ratio: 0.1}
train: {steps: 150000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
