"""Optimizers on ZeRO's flat partitions, and learning-rate schedules."""
