"""What the settings mean: the recipe, the layout, and their memory and time. Nothing here does I/O."""
