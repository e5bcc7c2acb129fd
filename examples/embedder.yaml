# A small embedder from random weights, which learns to find a sentence's translation. pairs.csv has the columns
# `english` and `german`. The first 64 channels of a vector work alone too. The size and the length are a starting point.
#
#   maskwork train examples/embedder.yaml
#   maskwork evaluate retrieval runs/embedder --data pairs.csv task.input=english task.target=german
#   maskwork export runs/embedder --out exported-embedder
model: {family: modernbert, layers: 2, width: 128, heads: 4, ffn: 256, dropout: 0.1}
data:
  train:
    - {path: pairs.csv, input: english, target: german}
  seq_len: 64
  vocab_size: 8000
batch: {global_size: 128}
objective: {name: contrastive, scale: 20, sizes: [128, 64]}
optimizer: {lr: 0.002, warmup: 50}
train: {steps: 1000, valid_every: 200}
out: runs/embedder
