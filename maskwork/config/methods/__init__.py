"""The settings of embedders, and of runs with a second network."""
