# A small T5 from random weights. Four rows in five fill in hidden spans of the text in texts/. The fifth translates,
# from pairs.csv, which has the columns `english` and `german`. The size and the length are a starting point.
#
#   maskwork train examples/t5_mixture.yaml
#   maskwork generate runs/t5-mixture "translate English to German: A dog runs."
model: {family: t5, layers: 2, width: 128, heads: 4, ffn: 512, dropout: 0.1}
data:
  train:
    - {path: texts/, weight: 4}
    - {path: pairs.csv, weight: 1, input: english, target: german, prefix: "translate English to German: "}
  seq_len: 64
  vocab_size: 8000
batch: {global_size: 32}
objective: {name: span_corruption}
optimizer: {name: adafactor, lr: 0.01, warmup: 500, schedule: inverse_sqrt, weight_decay: 0}
train: {steps: 10000, valid_every: 500}
checkpoint: {every: 500}
out: runs/t5-mixture
