"""A simulation of what a job of many ranks costs each of them on the host."""
