# A Llama of two layers that starts from the first and the last of its teacher's four, and learns from its predictions.
#
#   maskwork train llama-tiny data.train=texts/ out=teacher
#   maskwork train examples/distillation.yaml
#
# The teacher may as well be a model from the hub. For a student of another shape, leave `layers` out and add `model`.
teacher: {model: teacher, layers: [0, 3], weight: 0.5, temperature: 2}
data: {train: texts/, seq_len: 64}  # The tokenizer is the teacher's.
batch: {global_size: 16}
optimizer: {lr: 2.0e-3, warmup: 20}
train: {steps: 500}
out: runs/student
