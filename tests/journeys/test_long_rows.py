"""From a user's books to the rows that a run trains on, beside a plain loop that cuts each book into rows."""

import re
from itertools import islice

import numpy as np
import pytest

from maskwork.config import read_settings
from tests.journeys.support import sentences
from tests.recipes import prepared

ROW = 2048
BOOKS = sentences(6, 30_000)


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    folder = tmp_path_factory.mktemp("books")
    for number, text in enumerate(BOOKS):
        (folder / f"{number}.txt").write_text(text)
    return folder


def share_in_long_pieces(sizes):
    return sum(size for size in sizes if size > ROW / 2) / sum(sizes)


def pieces_of(example, vocabulary):
    """The lengths of the row's stretches that see themselves, each of which must be a quotation from a book."""
    ids, document = example.inputs.ids.copy(), np.broadcast_to(example.inputs.document, len(example.inputs.ids))
    if example.decoder:
        ids, document = np.concatenate((ids[:-1], example.labels)), 0
    elif len(example.targets) < len(ids):
        ids[example.targets] = example.labels
    is_text = ~np.isin(ids, list(vocabulary.special))
    piece = (~is_text).cumsum() + document
    pieces = [ids[is_text & (piece == number)] for number in np.unique(piece[is_text])]
    for text in (vocabulary.decode(each[::-1] if example.backward else each) for each in pieces):
        assert any(text in book for book in BOOKS)
    return map(len, pieces)


@pytest.mark.parametrize(
    "recipe",
    [
        *((f"{family}-tiny",) for family in ("modernbert", "llama", "gpt")),
        ("bert-tiny", "objective={name: masked_lm}"),
        ("unilm-tiny", "objective.bidirectional=0", "objective.seq2seq=0"),
        ("xlnet-tiny", "objective={pairs: false}"),
        ("t5-tiny", "objective={name: prefix_lm}"),
        ("llama-tiny", "objective={name: masked_diffusion, cut_rate: 0}"),
    ],
    ids=" ".join,
)
def test_the_share_of_tokens_that_see_over_half_a_long_row(recipe, books, tmp_path, caplog):
    sizes = ("data.seq_len=32", "batch.global_size=4", f"phases=[{{after_step: 1, data: {{seq_len: {ROW}}}}}]")
    values = read_settings(recipe[0], [f"data.train={books}", f"out={tmp_path}", *sizes, *recipe[1:]])
    with caplog.at_level("INFO", "maskwork"):
        inputs = prepared(values)[1]
    vocabulary, batches = inputs.tokenizer.vocabulary, islice(inputs.loaders.phases[1].batches(range(4)), 16)
    ours = [size for batch in batches for example in batch.examples for size in pieces_of(example, vocabulary)]
    plain = [min(ROW, left) for book in BOOKS for left in range(len(vocabulary.encode(book)), 0, -ROW)]
    assert share_in_long_pieces(ours) == pytest.approx(share_in_long_pieces(plain), abs=0.03)
    (logged,) = re.findall(r"In rows of 2,048, the mean context within a document is ([\d,]+)", caplog.text)
    assert int(logged.replace(",", "")) == pytest.approx(np.average(ours, weights=ours), rel=0.03)
