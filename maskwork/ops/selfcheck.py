"""The check that a run starts with: each fast op against the reference, on the real device.

Triton compiles a kernel again for each block size, each absent tensor and each size's divisibility by 16. So the
cases take these from the model, and the kernels that are checked are those that train. Only the rows are few.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from maskwork.ops.attention_inputs import MOST_KEYS_TABULATED, NARROW_RADIUS
from maskwork.ops.cases import Case, Cases, failure
from maskwork.ops.vocab_shard import VocabShard


@dataclass(frozen=True)
class OpShapes:
    """What a model asks of the ops on one tensor rank. The defaults stand for no model in particular."""

    width: int = 128
    heads: int = 2
    head_size: int = 64
    seq_len: int = 128
    ffn: int = 512
    vocab_rows: int = 256
    """Rows of this rank's output layer, padding included."""
    vocab_size: int = 203
    position_terms: tuple[str, ...] = ("none", "offset", "segments")
    """The kinds of attention: "none" without position terms, "offset" with T5's, "segments" with XLNet's."""
    attends: bool = True
    """False for a model without attention."""
    causal: bool = False
    memory: int = 0
    """Keys that come before a row's own."""
    activation: str = "gelu"
    gated: bool = False
    attention_bias: bool = True
    qkv_bias: bool = False
    """Biases on q, k and v, even without `attention_bias`."""
    feed_forward_bias: bool = True
    rms_norm: bool = False
    pre_norm: bool = False
    dropout: float = 0.1
    inner_dropout: bool = False
    norm_bias: bool = True
    """Whether LayerNorm has a bias. RMSNorm has none."""
    group: int = 1
    """Query heads to a key-value head."""
    windows: tuple[int | None, ...] = (None,)
    """Each `Window.radius` that a layer has, and None if some layer has no window."""
    rotary: bool = False
    qk_norm: bool = False
    score_dropout: bool = True
    """Whether attention's probabilities get the model's dropout."""
    experts: int = 0
    factored: bool = False
    """Whether the optimizer keeps sums by row and column, and so needs `RowColumnStatistics`."""
    private: bool = False
    """Whether rows may have private keys."""

    @property
    def attention_dropout(self) -> float:
        return self.dropout if self.score_dropout else 0

    @property
    def rotates_in_attention(self) -> bool:
        """With query-key norms, the op `rotary` comes in between."""
        return self.rotary and not self.qk_norm

    @property
    def biased_attention(self) -> bool:
        """Whether attention takes q, k and v straight from a product with a bias."""
        return (self.attention_bias or self.qkv_bias) and not self.qk_norm

    @property
    def radii(self) -> list[int]:
        return [radius for radius in self.windows if radius is not None]

    @property
    def few_heads(self) -> int:
        """The query heads of at most two key-value heads."""
        return min(self.heads, 2 * self.group)


def find_problems(ops: dict[str, Callable[..., Any]], cases: Iterable[Case]) -> dict[str, str]:
    """For each op that differs from the reference on one of the cases, or fails to run, what went wrong."""
    problems: dict[str, str] = {}
    for case in cases:
        if case.op in ops and case.op not in problems and (problem := failure(ops[case.op], case)):
            problems[case.op] = problem
    return problems


def self_check_cases(shapes: OpShapes, device: torch.device, dtype: torch.dtype) -> Iterator[Case]:
    """At least one case for every op, whether or not the model uses it."""
    for case in _plain_cases(shapes, Cases(device, dtype)):
        yield case
        if dtype == torch.bfloat16 and (variant := case.with_main_grads()).main_grads:
            yield variant


def _plain_cases(shapes: OpShapes, cases: Cases) -> Iterator[Case]:
    width, p, rms = shapes.width, shapes.dropout, shapes.rms_norm
    norm_bias = shapes.norm_bias and not rms
    yield from (cases.linear(), cases.linears(), cases.embedding())
    if shapes.experts:
        yield cases.grouped_linears(_shortened(width), _shortened(shapes.ffn))
        yield cases.grouped_linears(_shortened(shapes.ffn), _shortened(width), transposed=True)
    else:
        yield cases.grouped_linears()
    yield from attention_cases(cases, shapes)
    if shapes.rotary:
        for queries in (None, 7):  # A last block's queries are only some of the tokens.
            yield cases.rotary(
                2, 19, shapes.heads, shapes.head_size, group=shapes.group, norm=shapes.qk_norm, queries=queries
            )
    else:
        yield cases.rotary()
    yield cases.dropout(channels=width)
    yield cases.norm(channels=width, rms=rms, bias=norm_bias)
    alone = cases.dropout_add_norm(channels=width, p=0, rms=rms, bias=False, norm_bias=norm_bias)
    yield replace(alone, arguments=alone.arguments | {"residual": None})
    for bias in {shapes.attention_bias, shapes.feed_forward_bias}:
        yield cases.dropout_add(channels=width, p=p, bias=bias)
        case = cases.dropout_add_norm(channels=width, p=p, rms=rms, bias=bias, norm_bias=norm_bias)
        case = replace(case, arguments=case.arguments | {"post_norm": not shapes.pre_norm})
        yield from (case, replace(case, unused_output=0))  # The last norm has no next residual.
    inner_p, bias = p if shapes.inner_dropout else 0, shapes.feed_forward_bias
    for channels, gate in ((shapes.ffn, shapes.gated), (width, False)):  # A head may have an activation too.
        yield cases.activation(channels=channels, kind=shapes.activation, p=inner_p, bias=bias, gate=gate)
    vocab_rows = _shortened(shapes.vocab_rows, 2304)  # Over two of a kernel's blocks.
    padding = max(0, shapes.vocab_rows - shapes.vocab_size)
    vocab = VocabShard(0, vocab_rows - min(padding, vocab_rows // 2), None)
    for bias in (True, False):
        options = {"vocab": vocab, "label_smoothing": 0.1, "z_loss": 0.01}
        yield cases.linear_cross_entropy(39, 8, vocab_rows, bias=bias, **options)
    yield cases.linear_distillation(9, vocab_rows, vocab=vocab)
    yield cases.linear_sample(9, vocab_rows, vocab)
    yield cases.lstm(cell=_shortened(shapes.ffn), projection=_shortened(width))


def attention_cases(cases: Cases, shapes: OpShapes) -> Iterator[Case]:
    """Irregular rows, and a causal one that is long enough for tiles to be skipped and to need no mask."""
    keys = shapes.seq_len + shapes.memory
    sizes = [(2, _shortened(keys), "mixed")]
    if keys > _shortened(keys):
        sizes.append((1, min(keys, 272), "causal"))
    if keys > MOST_KEYS_TABULATED:
        sizes.append((1, MOST_KEYS_TABULATED + 1, "mixed"))
    if shapes.private:
        sizes += [(rows, length, "private" if pattern == "mixed" else "copies") for rows, length, pattern in sizes]
    for terms, window, (rows, length, pattern) in product(shapes.position_terms, shapes.windows, sizes):
        if terms != "none" and pattern in ("private", "copies"):
            continue
        # The model's own window might hide nothing in so short a row. One kernel serves all that are not narrow.
        radius = None if window is None else min(window, max(length // 2, NARROW_RADIUS + 1))
        case = cases.attention(
            rows, min(length, 272), length, shapes.few_heads, shapes.head_size,
            terms=terms, pattern=pattern, p=shapes.attention_dropout, group=shapes.group, radius=radius,
        )  # fmt: skip
        yield as_in_the_model(case, cases, shapes)


def as_in_the_model(case: Case, cases: Cases, shapes: OpShapes) -> Case:
    """A case of attention with the rotations and the biases that the model's calls have."""
    return cases.projected(case, rotary=shapes.rotates_in_attention, bias=shapes.biased_attention)


def _shortened(size: int, about: int = 80) -> int:
    """At most 15 more than `about`, which 16 divides, and with the same remainder by 16."""
    return min(size, about + size % 16)
