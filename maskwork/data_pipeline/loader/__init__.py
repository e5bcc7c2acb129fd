"""The data loader: from shards to the rows of each step."""
