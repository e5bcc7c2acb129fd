# Warner et al. (2024): the shape, and the first phase of the recipe, with AdamW for its StableAdamW.
model: {family: modernbert, layers: 22, width: 768, heads: 12, ffn: 1152, dropout: 0.1, rope_base: 10000}
data: {seq_len: 1024, vocab_size: 50368}
batch: {global_size: 4608}
optimizer: {lr: 8.0e-4, warmup: 640, schedule: constant, betas: [0.9, 0.98], eps: 1.0e-6}
train: {steps: 364000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
objective: {name: masked_lm, mask_rate: 0.3}
