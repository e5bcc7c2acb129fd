"""Training, loading and storing tokenizers."""
