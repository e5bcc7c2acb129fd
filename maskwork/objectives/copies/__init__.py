"""Objectives whose rows hold some of the text more than once, at the same positions, and so need private tokens."""
