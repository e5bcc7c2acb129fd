"""How a row is built: special tokens, templates and packing, for each kind of model."""
