"""Which rank holds what: the mesh, sharded parameters and activations, and pipeline stages."""
