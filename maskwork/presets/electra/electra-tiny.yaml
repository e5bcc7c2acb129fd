# For trying things. As in bert-tiny, it learns to use context on short rows, and then continues with longer ones.
model: {family: bert, layers: 2, width: 128, heads: 4, ffn: 512, dropout: 0.1, init_std: 0.06}
data: {seq_len: 16, vocab_size: 2048}
batch: {global_size: 64}
objective: {name: replaced_tokens, mask_rate: 0.3}
optimizer: {lr: 5.0e-4, warmup: 300, schedule: wsd, decay: 0.2}
train: {steps: 2400}
phases:
  - {after_step: 1900, data: {seq_len: 64}, batch: {global_size: 16}}
