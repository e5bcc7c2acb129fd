"""Weights at rest: checkpoints that any layout reads, and import and export."""
