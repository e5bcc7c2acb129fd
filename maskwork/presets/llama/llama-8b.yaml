# The shape is Llama 3's (Grattafiori et al., 2024); the initial weights, batch, optimizer, rate, schedule and steps are ours. Needs 8 GPUs of 80 GB.
model:
  {family: llama, layers: 32, width: 4096, heads: 32, kv_heads: 8, ffn: 14336, rope_base: 500000, tied: false, dropout: 0.0}
data: {seq_len: 8192, vocab_size: 128256}
batch: {global_size: 512}
optimizer: {lr: 3.0e-4, warmup: 2000, betas: [0.9, 0.95], weight_decay: 0.1, final_lr_ratio: 0.1}
train: {steps: 250000, valid_every: 2000, precision: bf16}
checkpoint: {every: 100}
parallel: {zero: 3}
