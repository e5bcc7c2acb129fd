"""What a layout costs in memory and in time, and the search of `maskwork plan`."""
