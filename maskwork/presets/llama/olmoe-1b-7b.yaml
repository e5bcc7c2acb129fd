# OLMoE-1B-7B (Muennighoff et al., 2024), with our initial weights and without its last annealing. Needs 8 GPUs of 80 GB.
model:
  {family: llama, layers: 16, width: 2048, heads: 16, ffn: 1024, qk_norm: across_heads, tied: false, dropout: 0.0,
   experts: 64, experts_per_token: 8, rescale_routing: false, balance_loss: 0.01, router_z_loss: 0.001}
data: {seq_len: 4096, vocab_size: 50304}
batch: {global_size: 1024}
optimizer: {lr: 4.0e-4, warmup: 2500, betas: [0.9, 0.95], eps: 1.0e-8, weight_decay: 0.1, schedule: cosine, final_lr_ratio: 0.1}
train: {steps: 1200000, valid_every: 2000, precision: bf16}
checkpoint: {every: 250}
