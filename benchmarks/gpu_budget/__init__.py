"""What a step of each base preset asks of one H100 of eight, counted without a GPU."""
