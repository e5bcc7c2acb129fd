"""The built-in model families, a file each."""
