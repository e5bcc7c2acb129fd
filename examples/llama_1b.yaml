# A Llama of 1B parameters from random weights, for a cluster. docs/cluster.md goes through it step by step.
# It has not been run at this size: the rate, the batch and the length are a starting point.
extends: llama-1b
data: {train: corpus, seq_len: 2048}
batch: {global_size: 512}
optimizer: {lr: 4.0e-4, warmup: 2%, schedule: wsd, decay: 10%}
train: {tokens: 100B}
checkpoint: {every: 1000, keep_every: 20000}
phases:
  - after_tokens: 90B  # Longer rows at the end, with as many tokens in a step.
    data: {seq_len: 8192}
    batch: {global_size: 128}
out: runs/llama
