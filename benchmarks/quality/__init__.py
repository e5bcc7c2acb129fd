"""How good a model some minutes of pretraining make, beside transformers' Trainer. See `__main__.py`."""
