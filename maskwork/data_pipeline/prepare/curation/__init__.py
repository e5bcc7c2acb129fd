"""Which documents a preparation drops: copies, those that overlap a benchmark, and those that a filter rejects."""
