"""Cutting a window into two segments, the second of which may come from elsewhere."""

from maskwork.objectives.base import SENTENCE, WORD, Text, Window


def split_point(text: Text, draw: float) -> tuple[int, int]:
    """Where to cut in two, at a sentence if there is one, and the kind of boundary that it is."""
    for kind in (SENTENCE, WORD):
        (boundaries,) = (text.starts[1:] & kind).nonzero()
        if len(boundaries):
            return int(boundaries[int(draw * len(boundaries))]) + 1, kind
    return 1 + int(draw * (len(text) - 1)), 0


def text_elsewhere(window: Window, length: int, kind: int, remembered: int, draw: float) -> Text | None:
    """Text of the window's block that the model cannot have seen, starting at that kind of boundary.

    It is in reading order. None means that the block has no room for it.
    """
    # The model sees tokens `first` to `last`: the window, and what it remembers on the side that it came from.
    behind = min(window.history, remembered)
    first = window.offset - (0 if window.backward else behind)
    last = window.offset + len(window) + (behind if window.backward else 0)
    # Count the possible starts on each side. They keep one token away, or the text could be the true continuation.
    before = max(0, first - length)
    after = max(0, len(window.block) - last - length)
    if not before + after:
        return None
    start = int(draw * (before + after))
    low, high = 0, before
    if start >= before:
        low, high = last + 1, last + 1 + after
        start += low - before
    # Move to a boundary, in reading order, within the starts from `low` to `high`.
    if window.backward:
        (found,) = (window.block.starts[low + length : start + length + 1] & kind).nonzero()
        start = low + int(found[-1]) if len(found) else start
        return window.block.cut(start, start + length).widened().mirrored()
    (found,) = (window.block.starts[start : min(high, start + 256)] & kind).nonzero()
    start += int(found[0]) if len(found) else 0
    return window.block.cut(start, start + length).widened()
