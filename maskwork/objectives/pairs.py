"""Cutting a window into two segments, the second of which may come from elsewhere."""

from maskwork.objectives.base import Window
from maskwork.rows.packing import SENTENCE, WORD, Text, separated

_SEARCHED = 64
"""Tokens in which an unrelated segment looks for a boundary to start at."""


def split_point(text: Text, draw: float) -> tuple[int, int]:
    """Where to cut in two, at a sentence if there is one, and the kind of boundary that it is."""
    for kind in (SENTENCE, WORD):
        (boundaries,) = (text.starts[1:] & kind).nonzero()
        if len(boundaries):
            return int(boundaries[int(draw * len(boundaries))]) + 1, kind
    return 1 + int(draw * (len(text) - 1)), 0


def text_elsewhere(window: Window, length: int, kind: int, remembered: int, draw: float, separator: int) -> Text | None:
    """Text that the model cannot have seen, in reading order, from that kind of boundary. None if there is none."""
    text = window.elsewhere(length + _SEARCHED, remembered, draw) if window.elsewhere else None
    if text is None:
        return None
    text = text.mirrored() if window.backward else text
    start = int((text.starts[:_SEARCHED] & kind).astype(bool).argmax())
    return separated(text.cut(start, start + length), separator, length)
