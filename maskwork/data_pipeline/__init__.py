"""From files to shards, and from shards to the rows of each step."""
