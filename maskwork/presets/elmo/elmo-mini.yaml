# The shape of the benchmark.
model: {family: elmo, layers: 2, width: 256, ffn: 1024, dropout: 0.1, negatives: 1024,
        characters: {filters: [[1, 32], [2, 32], [3, 64], [4, 128], [5, 256]]}}
data: {seq_len: 20}
batch: {global_size: 64}
optimizer: {lr: 0.2, clip: 0.5, warmup: 0, schedule: constant, weight_decay: 0}
