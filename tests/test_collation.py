import dataclasses

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskwork.batch import PADDING, Example, Tokens
from maskwork.collation import StackedRows, collate, evenly_padded, fixed_width


def example(rng, decoder):
    def tokens():
        length = rng.integers(1, 9)
        return Tokens(rng.integers(0, 99, length), rng.integers(0, 3, length), rng.integers(0, 2), 1)

    count = rng.integers(0, 4)
    labels, backward = rng.integers(-1, 99, count), bool(rng.integers(2))
    return Example(tokens(), np.zeros(count, int), labels, decoder=tokens() if decoder else None, backward=backward)


def tensors_of(batch):
    """Not the buffer itself, whose gaps hold anything."""
    fields = dataclasses.asdict(batch) | {"buffer": None}
    return [x for x in torch.utils._pytree.tree_leaves(fields) if isinstance(x, torch.Tensor)]


@given(st.integers(0, 999), st.integers(2, 7), st.booleans())
def test_rows_that_peers_made_give_the_micro_batch_that_one_would(seed, rows, decoder):
    rng = np.random.default_rng(seed)
    examples = [example(rng, decoder) for _ in range(rows)]
    cut, start = rng.integers(1, rows), rng.integers(0, rows)
    joined = StackedRows.joined([StackedRows.of(examples[:cut]), StackedRows.of(examples[cut:])])
    batch = joined.pack(slice(start, rows), start, pinned=False).to("cpu")
    torch.testing.assert_close(tensors_of(batch), tensors_of(collate(examples[start:], start)))
    assert batch.rows.tolist() == list(range(start, rows))
    for row, each in enumerate(examples[start:]):
        padding = batch.inputs.ids.shape[1] - len(each.inputs.ids)
        assert batch.inputs.ids[row].tolist() == [*each.inputs.ids, *[0] * padding]
        assert (
            batch.inputs.document[row].tolist() == [each.inputs.document] * len(each.inputs.ids) + [PADDING] * padding
        )
        assert [label for label in batch.labels[row].tolist() if label >= 0] == [x for x in each.labels if x >= 0]
        assert batch.backward[row] == batch.directions[row] == each.backward


def test_a_micro_batch_is_one_buffer_of_aligned_dense_tensors():
    rng = np.random.default_rng(0)
    batch = collate([example(rng, True) for _ in range(3)], 0)
    tensors = [batch.rows, batch.hidden, batch.labels, batch.inputs.rank, batch.decoder.ids, batch.weights]
    assert len({x.untyped_storage().data_ptr() for x in tensors}) == 1
    assert all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in tensors)


@given(st.integers(1, 5000))
def test_fixed_widths_are_few_and_add_little(longest):
    widths = {width: fixed_width(width, longest) for width in range(1, longest + 1)}
    assert all(width <= fixed <= min(longest, max(width + 7, width * 9 / 8)) for width, fixed in widths.items())
    assert len({fixed for width, fixed in widths.items() if width > longest / 2}) <= 10


def test_fixed_shapes_add_only_padding_and_keep_no_documents_lengths():
    rows = [Example(Tokens(np.arange(1, size + 1)), np.arange(size), np.arange(size)) for size in (11, 13)]
    plain, fixed = (StackedRows.of(rows).pack(slice(None), 0, False, longest).to("cpu") for longest in (None, 64))
    assert fixed.inputs.ids.shape == fixed.labels.shape == (2, 16) and plain.inputs.pattern and not fixed.inputs.pattern
    assert torch.equal(fixed.inputs.ids[:, :13], plain.inputs.ids) and torch.equal(fixed.labels[:, :13], plain.labels)
    assert (fixed.inputs.document[:, 13:] == PADDING).all() and (fixed.labels[:, 13:] == PADDING).all()


@given(st.integers(1, 8), st.integers(1, 8), st.integers(0, 300), st.integers(0, 2**32))
def test_uneven_micro_batches_are_as_many_as_even_ones_and_neither_larger_nor_more_padded(count, size, longest, seed):
    lengths = np.sort(np.random.default_rng(seed).integers(longest + 1, size=count * size))[::-1]
    edges, padded = evenly_padded(lengths, size), lengths.clip(min=1)
    assert (edges[0], len(edges), edges[-1]) == (0, count + 1, len(lengths))
    parts, even = np.split(padded, edges[1:-1]), np.split(padded, count)
    assert all(0 < len(part) * part.max() <= size * padded[0] for part in parts)
    assert max((part[0] - part).sum() for part in parts) <= max((part[0] - part).sum() for part in even)


def test_one_long_row_pads_no_short_one():
    assert evenly_padded(np.array([40, 9, 9, 9, 9, 9]), 3) == [0, 1, 6]
