# For trying things.
model: {family: modernbert, layers: 4, width: 64, heads: 4, ffn: 168, window: 8, dropout: 0.0, init_std: 0.04}
data: {seq_len: 64, vocab_size: 2048}
batch: {global_size: 16}
optimizer: {lr: 3.0e-3, lr_scale: {embedding: 2, vectors: 3}, warmup: 50, betas: [0.9, 0.98], schedule: wsd, decay: 0.45}
objective: {name: masked_lm, mask_rate: 0.3, valid_mask_rate: 0.15}
