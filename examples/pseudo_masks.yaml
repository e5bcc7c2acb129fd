# A small ModernBERT under UniLMv2's objective, which predicts each hidden span with and without the spans before it.
#   maskwork data preview examples/pseudo_masks.yaml
#   maskwork train examples/pseudo_masks.yaml
#   maskwork export runs/pseudo --out pseudo-export
model: {family: modernbert, layers: 4, width: 128, heads: 4, ffn: 192}
data: {train: texts/, seq_len: 64, vocab_size: 4096}     # The pseudo-masks and the true spans add 60% to a row.
objective: {name: pseudo_masked_lm, mask_rate: 0.3}
batch: {global_size: 32}
optimizer: {lr: 2.0e-3, warmup: 200}
train: {steps: 2000}
out: runs/pseudo
