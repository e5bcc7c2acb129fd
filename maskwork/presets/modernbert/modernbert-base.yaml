# The first phase of Warner et al. (2024), but with clipped AdamW for StableAdamW, and no batch ramp: see modernbert-base-phased.
model: {family: modernbert, layers: 22, width: 768, heads: 12, ffn: 1152, dropout: 0.1, rope_base: 10000}
data: {seq_len: 1024, vocab_size: 50368}
batch: {global_size: 4608}
# Their weight decay of 1e-5 is not multiplied by the rate, as AdamW's is.
optimizer: {lr: 8.0e-4, warmup: 640, schedule: constant, betas: [0.9, 0.98], eps: 1.0e-6, weight_decay: 0.0125}
train: {steps: 364000, valid_every: 2000, precision: bf16}
checkpoint: {every: 2000}
objective: {name: masked_lm, mask_rate: 0.3, valid_mask_rate: 0.15}
