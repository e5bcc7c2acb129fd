"""Checking, field by field, what a user's objective returns. A bad value would otherwise be cast, or crash a layer."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import CHARACTERS, PADDING, Example, Tokens
from maskwork.objectives.base import ObjectiveContext

# Visibility ranks, documents and segments are held in 32 bits, and kernels keep the extremes for themselves.
_LARGEST = 2**30


class BadExample(Exception):
    """The message goes on from "The objective ...", and names the field."""


def checked_example(example: object, context: ObjectiveContext, window: int) -> Example:
    """A copy of the example in which each field is an array of its proper type. It was made of `window` tokens."""
    model = context.model
    if not isinstance(example, Example):
        raise BadExample(f"returned {type(example).__name__}, not a maskwork.Example")
    if (example.decoder is not None) != model.traits.encoder_decoder:
        raise BadExample("must set `decoder` for an encoder-decoder family such as T5, and for no other")
    inputs = _checked_tokens(example.inputs, "inputs", context)
    decoder = None if example.decoder is None else _checked_tokens(example.decoder, "decoder", context)
    targets = _indices(example.targets, "targets", 0, len((decoder or inputs).ids) - 1)
    predicted = model.vocab_size if model.traits.reads_words else context.vocabulary.size
    labels = _indices(example.labels, "labels", PADDING, predicted - 1)
    if len(targets) != len(labels):
        raise BadExample(f"gave {len(targets)} `targets` and {len(labels)} `labels`")
    weights = _one_or_each(_numbers(example.weights, "weights"), "weights", len(labels), "labels")
    if (weights < 0).any():
        raise BadExample("gave negative `weights`")
    hidden = _one_or_each(_integers(example.hidden, "hidden", 0, 1), "hidden", len(labels), "labels")
    pair_label = _integer(example.pair_label, "pair_label", PADDING, 1)
    if pair_label != PADDING and not model.next_sentence:
        raise BadExample("gave a `pair_label`, which needs BERT or UniLM with model.next_sentence=true")
    return replace(
        example,
        inputs=inputs,
        decoder=decoder,
        targets=targets,
        labels=labels,
        weights=weights.astype(np.float32) if weights.ndim else float(weights),
        hidden=hidden.astype(bool) if hidden.ndim else bool(hidden),
        pair_label=pair_label,
        backward=bool(_integer(example.backward, "backward", 0, 1)),
        history=_integer(example.history, "history", 0, np.iinfo(np.int64).max),
        remember=_integer(example.remember, "remember", 0, len(inputs.ids)),
        consumed=None if example.consumed is None else _integer(example.consumed, "consumed", 1, window),
        divisor=None if example.divisor is None else _integer(example.divisor, "divisor", 0, _LARGEST),
    )


def _checked_tokens(tokens: object, side: str, context: ObjectiveContext) -> Tokens:
    model = context.model
    if not isinstance(tokens, Tokens):
        raise BadExample(f"gave {type(tokens).__name__} as `{side}`, not a maskwork.Tokens")
    ids = _indices(tokens.ids, f"{side}.ids", 0, context.vocabulary.size - 1)
    if not 0 < len(ids) <= context.length:
        advice = ". To add tokens, use less of the window, and say how much in `consumed`" if len(ids) else ""
        raise BadExample(f"made a row of {len(ids)} tokens in `{side}.ids`; data.seq_len is {context.length}{advice}")
    ranges = {
        "rank": (-_LARGEST, _LARGEST),
        "document": (PADDING, _LARGEST),
        "segment": (0, model.segments - 1) if model.segments else (-_LARGEST, _LARGEST),
    }
    if tokens.position is not None:
        ranges["position"] = (0, model.positions - 1) if model.positions else (-_LARGEST, _LARGEST)
    fields: dict[str, Any] = {}
    for name, (lowest, highest) in ranges.items():
        values = _integers(getattr(tokens, name), f"{side}.{name}", lowest, highest)
        fields[name] = _one_or_each(values, f"{side}.{name}", len(ids), "ids") if values.ndim else int(values)
    if model.traits.reads_words:
        field, shape = f"{side}.characters", (len(ids), model.characters.per_word)
        if tokens.characters is None or _numbers(tokens.characters, field).shape != shape:
            raise BadExample(f"must give `{field}` of shape {shape}, because {model.family} reads whole words")
        fields["characters"] = _integers(tokens.characters, field, 0, CHARACTERS - 1)
    return replace(tokens, ids=ids, **fields)


def _numbers(value: object, field: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:  # lists of unequal lengths
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise BadExample(f"gave {value!r:.60} as `{field}`, which takes finite numbers")
    return array


def _integers(value: object, field: str, lowest: int, highest: int) -> NDArray[np.int64]:
    array = _numbers(value, field)
    if array.dtype.kind == "f" and (array % 1).any():
        advice = "; `argsort().argsort()` turns scores into ranks" if field.endswith("rank") else ""
        raise BadExample(f"gave fractions in `{field}`, which takes whole numbers{advice}")
    if array.size and not lowest <= array.min().item() <= array.max().item() <= highest:
        outside = array.min() if array.min().item() < lowest else array.max()
        raise BadExample(f"gave {outside} in `{field}`, which runs from {lowest} to {highest} here")
    return array.astype(np.int64)


def _integer(value: object, field: str, lowest: int, highest: int) -> int:
    if (array := _integers(value, field, lowest, highest)).ndim:
        raise BadExample(f"gave an array as `{field}`, which is one number")
    return int(array)


def _indices(value: object, field: str, lowest: int, highest: int) -> NDArray[np.int64]:
    array = _numbers(value, field)
    if array.dtype == bool and array.size:
        raise BadExample(f"gave a boolean mask as `{field}`, which takes indices; `np.flatnonzero` finds them")
    if array.ndim != 1:
        raise BadExample(f"gave `{field}` of shape {array.shape}, which must have one dimension")
    return _integers(array, field, lowest, highest)


def _one_or_each(array: NDArray[Any], field: str, length: int, like: str) -> NDArray[Any]:
    if array.shape not in ((), (length,)):
        raise BadExample(f"gave a `{field}` that is neither one value nor as long as its `{like}`")
    return array
