"""What `finetune`, `evaluate` and `predict` do, for the command line and for Python. Nothing here imports torch."""
