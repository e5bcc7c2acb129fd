"""Checks maskwork on a real GPU. It passes only if every check was measured and right."""
