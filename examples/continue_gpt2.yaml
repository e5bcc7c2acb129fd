# Continue pretraining a model from the hub, on the text in texts/. docs/tutorial.md goes through it step by step.
model: {init_from: distilbert/distilgpt2}                # The model decides the shape, the tokenizer and the dropout.
data: {train: texts/, seq_len: 128}                      # Each row has 128 tokens.
batch: {global_size: 8}                                  # Each step has 8 rows.
optimizer: {lr: 2.0e-4, warmup: 5, schedule: linear}     # The rate rises for 5 steps, and then falls.
train: {steps: 20}
checkpoint: {keep: 1}
out: runs/continued
