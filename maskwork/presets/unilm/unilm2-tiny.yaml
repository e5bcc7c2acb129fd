# For trying things. It learns to use context on short rows with many masks, and then continues with longer ones.
extends: unilm-tiny
objective: {name: pseudo_masked_lm, mask_rate: 0.3}
