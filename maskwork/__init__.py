"""Distributed pretraining on DeepSpeed: every objective, the same run on any layout."""

__version__ = "0.1.0"
