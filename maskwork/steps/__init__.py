"""What a step computes: its networks and its loss terms."""
