"""Mixtures of experts: their settings, the router and its balance, and the layer."""
