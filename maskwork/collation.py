"""From examples to a `Batch` on a device: stacked into arrays, packed into one buffer, and sent in one copy."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from maskwork.batch import PADDING, Batch, Example, Integers, Pattern, TokenBatch, Tokens

_ALIGNMENT = 64
"""Bytes. Triton compiles a slower kernel for a tensor that is not aligned."""
_PADDED_WITH = {"inputs.document": PADDING, "decoder.document": PADDING, "labels": PADDING}
"""Every other field is padded with 0."""
_TOKEN_FIELDS = {"ids": np.int64, "rank": np.int32, "document": np.int32, "segment": np.int32, "position": np.int32}
_PRIVATE = "inputs.private"
"""A field that only rows with a private token have, so that all others keep their faster kernels."""
_TARGET_FIELDS = {"targets": np.int64, "labels": np.int64, "weights": np.float32, "hidden": np.bool_}
_ROW_FIELDS = {
    "pair_label": np.int64,
    "score": np.float32,
    "backward": np.bool_,
    "history": np.int64,
    "remember": np.int64,
}

Count = Literal[
    "targets", "pairs", "hidden", "rows", "scored_tokens", "tokens", "text", "predictions", "document_scores"
]
"""What the host counts in a global batch before its step. `count_rows` defines each."""
COUNTS: tuple[Count, ...] = get_args(Count)
Totals = Mapping[str, NDArray[np.float64]]
"""By name, a total for each component of the data mixture."""


@dataclass(frozen=True)
class StackedRows:
    """Examples as one array for each field, padded on the right."""

    arrays: dict[str, NDArray[Any]]
    """A sequence's fields are named as "inputs.ids"."""
    lengths: dict[str, NDArray[np.int64]]
    """Each row's length without padding: of "inputs", of "decoder" if there is one, and of "targets"."""
    divisors: NDArray[np.int64]
    """What each row adds to the number that the loss is divided by. Only the host needs them."""
    copies: NDArray[np.int64]
    """Each row's `Example.copies`, also for the host alone."""

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "StackedRows":
        sides = {"inputs": [example.inputs for example in examples]}
        if decoders := [example.decoder for example in examples if example.decoder is not None]:
            sides["decoder"] = decoders
        lengths = {side: [len(row.ids) for row in rows] for side, rows in sides.items()}
        lengths["targets"] = [len(example.targets) for example in examples]
        arrays: dict[str, NDArray[Any]] = {
            name: np.array([getattr(x, name) for x in examples], dtype) for name, dtype in _ROW_FIELDS.items()
        }
        for name, dtype in _TARGET_FIELDS.items():
            arrays[name] = _stack(name, [getattr(example, name) for example in examples], lengths["targets"], dtype)
        for side, rows in sides.items():
            spelled: dict[str, type] = {} if rows[0].characters is None else {"characters": np.int16}
            for field, kind in (_TOKEN_FIELDS | spelled).items():
                name = f"{side}.{field}"
                arrays[name] = _stack(name, [_field_of(row, field) for row in rows], lengths[side], kind)
        if any(row.private is not False for row in sides["inputs"]):
            arrays[_PRIVATE] = _stack(_PRIVATE, [row.private for row in sides["inputs"]], lengths["inputs"], np.int32)
        labelled = (arrays["labels"] >= 0).sum(1).tolist()
        divisors = [count if x.divisor is None else x.divisor for x, count in zip(examples, labelled, strict=True)]
        copies = np.array([example.copies for example in examples])
        return cls(arrays, {name: np.array(values) for name, values in lengths.items()}, np.array(divisors), copies)

    @classmethod
    def joined(cls, parts: Sequence["StackedRows"]) -> "StackedRows":
        """The rows of all parts, one after another."""
        arrays = {}
        for name in dict.fromkeys(name for part in parts for name in part.arrays):
            pieces = [part.arrays.get(name, np.zeros((len(part), 0), np.int32)) for part in parts]
            shape = np.max([piece.shape[1:] for piece in pieces], axis=0).astype(int)
            arrays[name] = np.full((sum(map(len, pieces)), *shape), _PADDED_WITH.get(name, 0), pieces[0].dtype)
            row = 0
            for piece in pieces:
                arrays[name][row : row + len(piece), *map(slice, piece.shape[1:])] = piece
                row += len(piece)
        lengths = {name: np.concatenate([part.lengths[name] for part in parts]) for name in parts[0].lengths}
        divisors = np.concatenate([part.divisors for part in parts])
        return cls(arrays, lengths, divisors, np.concatenate([part.copies for part in parts]))

    def __len__(self) -> int:
        return len(self.lengths["inputs"])

    def longest_first(self, first_row: int) -> tuple["StackedRows", list[int]]:
        """The rows sorted by length, and where each was. Each keeps its number, and so its dropout masks."""
        order = np.argsort(-sum(self.lengths.values()), kind="stable")
        arrays = {name: array[order] for name, array in self.arrays.items()} | {"rows": first_row + order}
        lengths = {name: values[order] for name, values in self.lengths.items()}
        return StackedRows(arrays, lengths, self.divisors[order], self.copies[order]), order.tolist()

    def pack(self, rows: slice, first_row: int, pinned: bool, fixed_up_to: int | None = None) -> "PackedBatch":
        """These rows, padded to the longest among them. `first_row` is their place in the global batch.

        For CUDA graphs, `fixed_up_to` is the run's row length. They are then padded further, to one of a few shapes.
        """
        lengths = {name: values[rows] for name, values in self.lengths.items()}
        count = len(lengths["inputs"])
        # At least one column, so that a batch without targets runs the same code as any other.
        widths = {name: max(1, int(values.max())) for name, values in lengths.items()}
        if fixed_up_to:
            widths = {name: fixed_width(width, fixed_up_to) for name, width in widths.items()}
        arrays: dict[str, NDArray[Any]] = {"rows": np.arange(first_row, first_row + count)}
        for name, array in self.arrays.items():
            side = "targets" if name in _TARGET_FIELDS else name.partition(".")[0]
            arrays[name] = _with_width(name, array[rows], widths[side]) if side in widths else array[rows]
        if _PRIVATE in arrays and not arrays[_PRIVATE].any():
            del arrays[_PRIVATE]

        sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays.values()]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=pinned)
        fields, start, memory = {}, 0, buffer.numpy()
        for (name, array), size in zip(arrays.items(), sizes, strict=True):
            place = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
            place[...] = array
            strides = [stride // array.itemsize for stride in place.strides]
            fields[name] = _Field(getattr(torch, array.dtype.name), array.shape, strides, start // array.itemsize)
            start += size
        patterns = {
            side: find_pattern(arrays[f"{side}.document"], arrays[f"{side}.rank"], arrays[f"{side}.position"])
            for side in lengths
            if side != "targets"
        }
        if _PRIVATE in arrays:
            patterns["inputs"] = None
        if fixed_up_to:  # A graph would freeze the documents' lengths. Whole rows have the same in every batch.
            patterns = {side: each if each and _is_whole(each, count) else None for side, each in patterns.items()}
        return PackedBatch(first_row, buffer, fields, patterns, tuple(arrays["backward"].tolist()))


@dataclass(frozen=True)
class _Field:
    """Where a tensor lies in a buffer, counted in its own elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: list[int]
    offset: int


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch in one host buffer."""

    first_row: int
    buffer: torch.Tensor
    fields: dict[str, _Field]
    patterns: dict[str, Pattern | None]
    directions: tuple[bool, ...]

    def to(self, device: torch.device | str) -> Batch:
        """The host does not wait for the copy of a pinned buffer."""
        buffer = self.buffer.to(device, non_blocking=True)
        typed = {dtype: buffer.view(dtype) for dtype in {field.dtype for field in self.fields.values()}}
        tensors = {
            name: typed[field.dtype].as_strided(field.shape, field.strides, field.offset)
            for name, field in self.fields.items()
        }
        sides = {
            side: TokenBatch(
                **{field: tensors[f"{side}.{field}"] for field in _TOKEN_FIELDS},
                characters=tensors.get(f"{side}.characters"),
                pattern=pattern,
                private=tensors.get(f"{side}.private"),
            )
            for side, pattern in self.patterns.items()
        }
        return Batch(
            first_row=self.first_row,
            inputs=sides["inputs"],
            decoder=sides.get("decoder"),
            directions=self.directions,
            buffer=buffer,
            **{name: tensors[name] for name in ("rows", *_TARGET_FIELDS, *_ROW_FIELDS)},
        )


def collate(examples: Sequence[Example], first_row: int, device: torch.device | str = "cpu") -> Batch:
    """Stack examples into a batch on a device."""
    return StackedRows.of(examples).pack(slice(None), first_row, torch.device(device).type == "cuda").to(device)


def evenly_padded(lengths: Integers, size: int) -> list[int]:
    """The edges of micro-batches that have `size` rows on average, and little padding. The lengths must fall.

    Few of the longest rows go together, as those differ most. Padded, no micro-batch is larger than `size` of the
    longest row.
    """
    lengths = lengths.clip(min=1)
    room = size * int(lengths[0])

    def edges(most_padding: int) -> list[int]:
        found = [0]
        for to_come in reversed(range(len(lengths) // size)):
            rows = lengths[found[-1] : len(lengths) - to_come]
            padding = (rows[0] - rows[: room // rows[0]]).cumsum()
            found.append(found[-1] + int(padding.searchsorted(most_padding, "right")))
        return found

    return edges(bisect_left(range(room), True, key=lambda most: edges(most)[-1] == len(lengths)))


def fixed_width(width: int, longest: int) -> int:
    """The next multiple of 8, or of an eighth of the power of two below if that is more; never beyond a full row.

    Up to 8 nothing is added, as a task's head reads exactly one or two targets.
    """
    unit = max(8, 2 ** (width - 1).bit_length() // 16)
    return width if width <= 8 else min(width + -width % unit, max(width, longest))


def _with_width(name: str, array: NDArray[Any], width: int) -> NDArray[Any]:
    if width <= array.shape[1]:
        return array[:, :width]
    wide = np.full((len(array), width, *array.shape[2:]), _PADDED_WITH.get(name, 0), array.dtype)
    wide[:, : array.shape[1]] = array
    return wide


def _is_whole(pattern: Pattern, rows: int) -> bool:
    return len(pattern.lengths) == rows and not pattern.padded


def count_rows(rows: StackedRows, components: Sequence[int], size: int) -> Totals:
    """Every `Count` of these rows. `components` gives each row's component, of the mixture's `size`."""
    labelled, document = rows.arrays["labels"] >= 0, rows.arrays["inputs.document"]
    text, has_targets = (document >= 0).sum(1), labelled.any(1)
    by_row: dict[Count, ArrayLike] = {
        "targets": rows.divisors,
        "pairs": rows.arrays["pair_label"] >= 0,
        "hidden": (labelled & rows.arrays["hidden"]).sum(1),  # targets that are hidden text
        "rows": has_targets,
        "scored_tokens": text * has_targets,
        "tokens": rows.lengths["inputs"] - rows.copies,
        "text": text,  # tokens that are no padding
        "predictions": rows.lengths["targets"],
        "document_scores": _document_scores(rows),
    }
    return {name: np.bincount(components, values, size).astype(float) for name, values in by_row.items()}


def _document_scores(rows: StackedRows) -> NDArray[np.float64]:
    """For each row, the pairs of tokens that share a document. With private tokens, only those that are seen."""
    document = rows.arrays["inputs.document"]
    starts = np.flatnonzero(document_begins(document))
    sizes = np.diff(starts, append=document.size) * (document.ravel()[starts] >= 0)
    scores = np.bincount(starts // document.shape[1], sizes**2, len(document)).astype(float)
    for row in np.flatnonzero(rows.arrays[_PRIVATE].any(1)) if _PRIVATE in rows.arrays else ():
        real = document[row] >= 0
        scores[row] = _seen_pairs(
            *(rows.arrays[name][row, real] for name in ("inputs.document", "inputs.rank", _PRIVATE))
        )
    return scores


def _seen_pairs(document: Integers, rank: Integers, private: Integers) -> int:
    """The queries that see a key are one run of the tokens in their order by document and rank."""
    base = document.astype(np.int64) << 32
    order = np.sort(base + rank)
    highest = np.where(private, rank, np.iinfo(np.int32).max)
    return int((order.searchsorted(base + highest, "right") - order.searchsorted(base + rank)).sum())


def _field_of(row: Tokens, field: str) -> Any:
    return np.arange(len(row.ids)) if field == "position" and row.position is None else getattr(row, field)


def _stack(name: str, values: Sequence[Any], lengths: Sequence[int], dtype: type) -> NDArray[Any]:
    shape = (len(values), max(1, *lengths), *np.shape(values[0])[1:])
    array: NDArray[Any] = np.full(shape, _PADDED_WITH.get(name, 0), dtype)
    for row, (value, length) in enumerate(zip(values, lengths, strict=True)):
        array[row, :length] = value
    return array


def document_begins(document: Integers) -> NDArray[np.bool_]:
    """Where a document, or a run of padding, begins in these rows."""
    begins = np.ones(document.shape, bool)
    begins[:, 1:] = document[:, 1:] != document[:, :-1]
    return begins


def find_pattern(document: Integers, rank: Integers, position: Integers | None = None) -> Pattern | None:
    """The pattern that these fields, [rows, length], come to, if any."""
    begins = document_begins(document)
    real = document[:, 1:] >= 0
    # If the documents' numbers rise, none comes back after another.
    may_return = begins[:, 1:] & real & (document[:, 1:] <= np.maximum.accumulate(document, 1)[:, :-1])
    continues = ~begins[:, 1:] & real
    rises = np.diff(rank)[continues]
    causal = bool(rises.any())
    if may_return.any() or (causal and (rises <= 0).any()):
        return None
    lengths = np.diff(np.flatnonzero(begins), append=begins.size)
    consecutive = position is not None and not ((np.diff(position) != 1) & continues).any()
    return Pattern(causal, tuple(lengths.tolist()), padded=bool(document.min() < 0), consecutive=consecutive)
