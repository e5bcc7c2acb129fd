"""Rows that hold a text in several copies.

A text is predicted in numbered *parts*, one after another. Part n has two copies. The masked one is private and has
the visibility rank 2n, and the true one has 2n + 1. So a masked part sees itself and the true parts before it, and
nothing else sees it.
"""

from typing import NamedTuple

import numpy as np

from maskwork.batch import Integers, Tokens


class Copy(NamedTuple):
    """Some tokens of a packed row, as the model is to read them."""

    places: Integers
    """Where they are in the packed row, which gives them their documents and positions."""
    ids: Integers
    part: Integers
    masked: bool


def true_copy(packed: Tokens, places: Integers, part: Integers) -> Copy:
    """Of the tokens at these places, less each document's last part, which no masked part would see."""
    document = np.asarray(packed.document)[places]
    last = np.zeros(document.max(initial=0) + 1, np.int64)
    np.maximum.at(last, document, part)
    is_seen = part < last[document]
    return Copy(places[is_seen], packed.ids[places[is_seen]], part[is_seen], masked=False)


def laid_out(packed: Tokens, *copies: Copy) -> tuple[Tokens, list[Integers]]:
    """The row, and for each copy where its tokens are in it.

    A document's copies follow each other. What a run of tokens sees then lies in at most two runs, and attention
    skips the rest.
    """
    sizes = [len(copy.places) for copy in copies]
    places = np.concatenate([copy.places for copy in copies])
    private = np.repeat([copy.masked for copy in copies], sizes)
    rank = 2 * np.concatenate([copy.part for copy in copies]) + ~private
    document, position = np.asarray(packed.document)[places], np.asarray(packed.position)[places]
    order = document.argsort(kind="stable")
    ids = np.concatenate([copy.ids for copy in copies])
    tokens = Tokens(ids[order], rank[order], document[order], position=position[order], private=private[order])
    return tokens, np.split(order.argsort(), np.cumsum(sizes)[:-1])
