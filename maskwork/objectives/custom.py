"""A user's own objective: a function `(window, rng, vocabulary, **settings) -> Example`, named by import path.

The function may declare two attributes: `window`, which gives the tokens to read for a row of a given length, and
`tokens`, the special tokens that it needs. What it returns is checked field by field, because a bad value would
otherwise be cast, or crash a layer.
"""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import BIAS_BY_INDEX, CHARACTERS, PADDING, Example, Integers, Tokens
from maskwork.config.urls import map_strings, reveal
from maskwork.errors import UserError
from maskwork.io.users_code import import_users_code
from maskwork.objectives.base import Objective, ObjectiveContext, Window

_TRIAL_WINDOWS = 1000
# By its distance from the target: where a label is left in sight by mistake, and what to do about it.
_COPIES = {
    0: ("at its target", "Mask those tokens, or shift the labels"),
    1: ("after its target", "To hide later tokens, give `Tokens` a rising `rank`, such as np.arange(len(ids))"),
    -1: ("before its target", "To hide earlier tokens, give `Tokens` a falling `rank`"),
}
_DECLARABLE = ("pad", "eos", "cls", "sep", "mask", "fim")
# Visibility ranks, documents and segments are held in 32 bits, and kernels keep the extremes for themselves.
_LARGEST = 2**30


def declared_tokens(path: str) -> tuple[str, ...]:
    """The special tokens that a user's function says it needs."""
    tokens = getattr(import_users_code(path, "objective"), "tokens", ())
    if not isinstance(tokens, list | tuple) or any(token not in _DECLARABLE for token in tokens):
        raise UserError(f"{path}.tokens is {tokens!r}. It must be a list of some of: {', '.join(_DECLARABLE)}.")
    return tuple(tokens)


class CustomObjective(Objective):
    """Calls a user's function, and checks each example that it returns."""

    def __init__(self, context: ObjectiveContext, path: str, settings: Mapping[str, Any]) -> None:
        self.context, self.path, self.settings = context, path, settings
        self.window = self.predictions = context.length
        # XLNet predicts from a second stream, which sees only the visibility ranks below its target's.
        self.two_streams = "permuted" in context.rows.kinds
        self.has_private_tokens = _takes_private_tokens(context)
        if context.estimating:
            return
        self.function = import_users_code(path, "objective")
        self.settings = map_strings(reveal, dict(settings))  # A URL among them is stored without its secrets.
        try:
            inspect.signature(self.function).bind(None, None, None, **settings)
        except TypeError as error:
            raise UserError(
                f"{path} must take (window, rng, vocabulary) and the settings beside its name: {error}."
            ) from None
        if (declared := getattr(self.function, "window", None)) is not None:
            size = declared(context.length) if callable(declared) else None
            if not isinstance(size, int | np.integer) or size < 1:
                raise UserError(
                    f"{path}.window must be a function from data.seq_len to a positive number of tokens, "
                    "such as `lambda length: length + 1`."
                )
            self.window = int(size)

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        try:
            returned = self.function(_writable(window), rng, self.context.vocabulary, **self.settings)
        except SystemExit as error:
            raise UserError(f"The objective {self.path} called sys.exit({error.code!r}).") from error
        try:
            example = checked_example(returned, self.context, self.window)
        except BadExample as error:
            raise UserError(f"The objective {self.path} {error}.") from None
        return _with_targets_last(example) if self.two_streams else example

    def check_teaches(self, examples: Iterator[Example]) -> None:
        """Refuse the objective if none of its first examples gives the model anything to learn."""
        problem = "no target that carries a loss. Set `targets` and `labels`"
        for example in islice(examples, _TRIAL_WINDOWS):
            counts = (example.labels != PADDING) & (np.asarray(example.weights) != 0)
            targets, labels = example.targets[counts], example.labels[counts]
            if len(targets) and (flaw := self._flaw(example.decoder or example.inputs, targets, labels)):
                problem = flaw
            elif len(targets) or example.pair_label != PADDING:
                return
        raise UserError(f"In {_TRIAL_WINDOWS:,} examples, the objective {self.path} gave {problem}.")

    def _flaw(self, row: Tokens, targets: Integers, labels: Integers) -> str | None:
        """Why predicting these labels teaches nothing, if it does not."""
        if self.context.rows.predicts_words:
            return None
        ranks, documents, private = (np.broadcast_to(x, len(row.ids)) for x in (row.rank, row.document, row.private))
        if self.two_streams and ranks[targets].max() == ranks.min():
            return (
                "no target that sees any text. On XLNet a prediction sees only tokens of a lower `rank` than "
                "its target's, so give the context a lower one"
            )
        if (labels == self.context.vocabulary.named.get("mask")).all():
            return "only the mask token as `labels`. Take them before masking, or mask a copy of `window.tokens`"
        for offset, (place, advice) in _COPIES.items():
            inside = (targets + offset >= 0) & (targets + offset < len(row.ids))
            queries, keys = targets[inside], targets[inside] + offset
            is_earlier = ranks[keys] < ranks[queries] if self.two_streams else ranks[keys] <= ranks[queries]
            is_seen = is_earlier & (documents[keys] == documents[queries])
            is_seen &= ~private[keys] | (ranks[keys] == ranks[queries])
            if inside.any() and (is_seen & (row.ids[keys] == labels[inside])).all():
                return f"only `labels` that the model can copy: each is the token {place}, which it sees. {advice}"
        return None


def _takes_private_tokens(context: ObjectiveContext) -> bool:
    return "cloze" in context.rows.kinds or "causal" in context.rows.kinds


def _writable(window: Window) -> Window:
    """A window that the function may write to. Later windows share the stored block."""
    return replace(window, tokens=window.tokens.copy(), starts=window.starts.copy())


def _with_targets_last(example: Example) -> Example:
    """If all tokens have one visibility rank, the targets get a higher one, and so see all the others."""
    inputs = example.inputs
    if np.ptp(inputs.rank):
        return example
    rank = np.zeros(len(inputs.ids), np.int64)
    rank[example.targets[example.labels != PADDING]] = 1
    return replace(example, inputs=replace(inputs, rank=rank))


class BadExample(Exception):
    """The message continues "The objective ...", and names the field."""


def checked_example(example: object, context: ObjectiveContext, window: int) -> Example:
    """A copy of the example in which each field is an array of its proper type. It was made of `window` tokens."""
    model = context.model
    if not isinstance(example, Example):
        raise BadExample(f"returned {type(example).__name__}, not a maskwork.Example")
    if (example.decoder is not None) != context.rows.has_decoder:
        raise BadExample("must set `decoder` for an encoder-decoder family such as T5, and for no other")
    inputs = _checked_tokens(example.inputs, "inputs", context)
    decoder = None if example.decoder is None else _checked_tokens(example.decoder, "decoder", context)
    targets = _indices(example.targets, "targets", 0, len((decoder or inputs).ids) - 1)
    predicted = model.vocab_size if context.rows.predicts_words else context.vocabulary.size
    labels = _indices(example.labels, "labels", PADDING, predicted - 1)
    if len(targets) != len(labels):
        raise BadExample(f"gave {len(targets)} `targets` and {len(labels)} `labels`")
    weights = _one_or_each(_numbers(example.weights, "weights"), "weights", len(labels), "labels")
    if (weights < 0).any():
        raise BadExample("gave negative `weights`")
    hidden = _one_or_each(_integers(example.hidden, "hidden", 0, 1), "hidden", len(labels), "labels")
    pair_label = _integer(example.pair_label, "pair_label", PADDING, 1)
    if pair_label != PADDING and not model.has_pair_head:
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
        copies=_integer(example.copies, "copies", 0, len(inputs.ids) - 1),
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
        "segment": (0, model.token_types - 1) if model.token_types else (-_LARGEST, _LARGEST),
    }
    if tokens.position is not None:
        ranges["position"] = (0, model.max_positions - 1) if model.max_positions else (-_LARGEST, _LARGEST)
    fields: dict[str, Any] = {}
    for name, (lowest, highest) in ranges.items():
        values = _integers(getattr(tokens, name), f"{side}.{name}", lowest, highest)
        fields[name] = _one_or_each(values, f"{side}.{name}", len(ids), "ids") if values.ndim else int(values)
    private = _one_or_each(_integers(tokens.private, f"{side}.private", 0, 1), f"{side}.private", len(ids), "ids")
    if private.any() and not _takes_private_tokens(context):
        reason = "it has no attention" if context.rows.predicts_words else BIAS_BY_INDEX
        raise BadExample(f"set `{side}.private`, which {model.family} cannot take: {reason}")
    fields["private"] = np.broadcast_to(private, len(ids)).astype(bool) if private.any() else False
    if context.rows.predicts_words:
        field, shape = f"{side}.characters", (len(ids), model.characters_per_word)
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
