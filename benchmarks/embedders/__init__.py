"""Contrastive training beside sentence-transformers: the time of a step, and what the same time teaches."""
