# For trying things.
model: {family: elmo, layers: 2, width: 64, ffn: 256, dropout: 0.1, negatives: 256,
        characters: {size: 8, per_word: 16, filters: [[1, 16], [2, 16], [3, 32], [4, 64]], highways: 1}}
data: {seq_len: 64, vocab_size: 2048}
batch: {global_size: 16}
optimizer: {name: adamw, lr: 5.0e-3, warmup: 50}
