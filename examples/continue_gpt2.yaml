# Go on pretraining a model from the hub, on your own text in texts/. The model decides the shape and the tokenizer.
#
#   maskwork train examples/continue_gpt2.yaml
#   maskwork export runs/continued --out continued-export
#
# The run ends by printing the held-out loss from before and after. The rate and the length are a starting point.
model: {init_from: distilbert/distilgpt2, dropout: 0.1}
data: {train: texts/, seq_len: 256}
batch: {global_size: 8}
optimizer: {lr: 5.0e-5, warmup: 0.1, schedule: linear}
train: {steps: 300, valid_every: 100}
checkpoint: {every: 100, keep: 1}
out: runs/continued
