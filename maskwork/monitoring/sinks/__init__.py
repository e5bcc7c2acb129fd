"""The places that each step's record goes to."""
