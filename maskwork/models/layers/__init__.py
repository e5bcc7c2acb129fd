"""The layers that all families are built from."""
