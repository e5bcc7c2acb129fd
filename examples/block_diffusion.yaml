# A small Llama that writes eight tokens at a time, by block diffusion. Set model.init_from to convert a trained one.
#   maskwork train examples/block_diffusion.yaml
#   maskwork evaluate lm runs/blocks --data texts/ --limit 16
#   maskwork generate runs/blocks "The for statement" --max-new-tokens 32 --diffusion-steps 16
extends: llama-tiny
data: {train: texts/, seq_len: 128}                      # Under block diffusion a row holds these tokens twice.
objective: {name: block_diffusion, block: 8}
train: {steps: 2000}
out: runs/blocks
