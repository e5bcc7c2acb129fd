# A small ModernBERT that learns to find replaced tokens, with DeBERTa-v3's sharing of the embedding.
#
#   maskwork train examples/replaced_tokens.yaml
#   maskwork export runs/discriminator --out discriminator
#   maskwork export runs/discriminator --out generator --network generator
model: {family: modernbert, layers: 4, width: 128, heads: 4, ffn: 336, window: 32, dropout: 0.0, init_std: 0.06}
data: {train: texts/, seq_len: 64, vocab_size: 4096}
batch: {global_size: 32}
objective: {name: replaced_tokens, sharing: deberta, generator_layers: 2}
optimizer: {lr: 1.0e-3, warmup: 200, schedule: wsd, decay: 0.2}
train: {steps: 4000, valid_every: 500}
out: runs/discriminator
