"""Proof that a model computes and learns here as it does in transformers."""
