# Peters et al. (2018), but with at most 100,000 words to predict, for their 793,471.
# Half of the rows train each direction. Their loss is 20 times ours, so their clip of 10 is 0.5 here.
model: {family: elmo, layers: 2, width: 512, ffn: 4096, dropout: 0.1}
data: {seq_len: 20}
batch: {global_size: 768}
optimizer: {lr: 0.2, clip: 0.5, warmup: 0, schedule: constant, weight_decay: 0}
train: {steps: 1000000, valid_every: 5000}
checkpoint: {every: 5000}
