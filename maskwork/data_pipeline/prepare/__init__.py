"""Offline preparation: from raw files to shards of tokens."""
