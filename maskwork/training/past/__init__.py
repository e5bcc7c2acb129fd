"""The rows that a run has trained on: recording where they came from, and making them again.

- `recording.py`: the loop's side, which writes batches.jsonl.
- `rows.py`: one step's rows, from that file. `replay.py` does without it, for runs of earlier releases.
- `sources.py`, `waypoint.py`: finding the text of a phase that may have ended, and reading on from a point in it.
"""
