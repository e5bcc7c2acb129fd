"""From a pretrained model to a task: fine-tuning, decoding, scores and adversarial training."""
