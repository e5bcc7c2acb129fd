"""The commands that use a model, beside a plain transformers script that does the same."""
