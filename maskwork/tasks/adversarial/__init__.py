"""Adversarial training for reading comprehension, after Liu et al. (2020)."""
