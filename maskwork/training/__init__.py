"""Training, for pretraining and fine-tuning alike. `run.py` sets a run up, and `trainer.py` has the loop."""
