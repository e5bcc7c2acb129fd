# For trying things.
extends: llama-tiny
model: {family: gemma, window: 32, global_layers: [1]}
