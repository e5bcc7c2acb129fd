"""The one loop, for pretraining and fine-tuning alike."""
