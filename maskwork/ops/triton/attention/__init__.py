"""Attention on a GPU: our kernels, their launches, and the choice between them and torch's."""
