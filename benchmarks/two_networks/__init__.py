"""Distillation and replaced-token detection, each beside a control."""
