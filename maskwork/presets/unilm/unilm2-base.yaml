# Bao et al. (2020), but without their relative position bias, and with a mask in place of every hidden token.
model: {family: unilm, layers: 12, width: 768, heads: 12, ffn: 3072, dropout: 0.1}
data: {seq_len: 512, vocab_size: 30522}
batch: {global_size: 7680}
objective: {name: pseudo_masked_lm}
optimizer: {lr: 6.0e-4, warmup: 24000, schedule: linear, betas: [0.9, 0.98], eps: 1.0e-6}
train: {steps: 500000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
