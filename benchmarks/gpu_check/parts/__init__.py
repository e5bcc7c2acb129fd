"""The parts of the check. Each module gives its checks, and `__main__.py` their order."""
