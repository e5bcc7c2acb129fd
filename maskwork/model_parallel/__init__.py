"""Which rank holds what: the mesh, sharded parameters, the tensor-parallel layers, and the cuts between stages."""
