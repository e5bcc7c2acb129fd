"""Seeded calls of each op, and their comparison with the reference: for the self-check and for tests."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from maskwork.distributed.patches import patched
from maskwork.distributed.threads import backward_in_this_thread
from maskwork.ops import reference
from maskwork.ops.attention_inputs import PositionBias, Rotation, T5RelativeBias, Visibility, Window, XLNetRelativeBias
from maskwork.ops.matmul import Matmul
from maskwork.ops.randomness import Dropout, dropout_ids, dropout_key
from maskwork.ops.vocab_shard import TeacherLogits, VocabShard

# The largest error allowed, as a share of the largest value in the reference's tensor (or of 1).
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_MOST_DRAWN = 4_194_301
"""A prime. Larger tensors repeat these values, as the host takes seconds to draw those of a real micro-batch."""


@dataclass(frozen=True)
class Case:
    """One call of an op, by keyword; the first argument is the one that decides the back end."""

    op: str
    arguments: dict[str, Any]
    unused_output: int | None = None
    """The index of an output that gets no gradient."""
    main_grads: tuple[str, ...] = ()
    """The learned tensors that have an fp32 `main_grad`, which already holds something."""

    def learned(self) -> dict[str, Tensor]:
        """The tensors that receive gradients, by name."""
        terms = self.arguments.get("terms")
        named = self.arguments | (terms.learned() if terms else {})
        for name, value in self.arguments.items():
            if isinstance(value, list):
                named |= {f"{name}[{index}]": x for index, x in enumerate(value)}
        return {name: x for name, x in named.items() if isinstance(x, Tensor) and x.requires_grad}

    def call(self, function: Callable[..., Any]) -> tuple[Tensor, ...]:
        (_, first), *rest = self.arguments.items()
        outputs = function(first, **dict(rest))
        return outputs if isinstance(outputs, tuple) else (outputs,)

    @torch.enable_grad()
    def results(self, function: Callable[..., Any]) -> dict[str, Tensor]:
        """Every output, and every gradient under seeded upstream gradients."""
        learned = self.learned()
        for tensor in learned.values():
            vars(tensor).pop("main_grad", None)
        if self.main_grads:
            sizes = [learned[name].numel() for name in self.main_grads]
            buffer = torch.ones(sum(sizes), device=learned[self.main_grads[0]].device)
            for name, total in zip(self.main_grads, buffer.split(sizes), strict=True):
                vars(learned[name])["main_grad"] = total.view(learned[name].shape)
        outputs = self.call(function)
        live = [out for index, out in enumerate(outputs) if out.requires_grad and index != self.unused_output]
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(out.shape, generator=generator, device="cpu").to(out) for out in live]
        # Given `upstream` itself, torch would import sympy to compare shapes. These sums have the same gradients.
        sums = [(out * each).sum() for out, each in zip(live, upstream, strict=True)]
        with backward_in_this_thread():
            found = torch.autograd.grad(sums, list(learned.values()), allow_unused=bool(self.main_grads))
        gradients = dict(zip(learned, found, strict=True))
        for name in self.main_grads:
            total = vars(learned[name])["main_grad"]
            gradients[name] = total if gradients[name] is None else total + gradients[name]
        return {f"output {i}": out.detach() for i, out in enumerate(outputs)} | {
            f"gradient of {name}": gradient for name, gradient in gradients.items()
        }

    def with_main_grads(self) -> "Case":
        """The same call on parameters that ZeRO-1 holds in bf16."""
        names = [name for name in self.learned() if "weight" in name or "bias" in name]
        return replace(self, main_grads=tuple(names))


@dataclass(frozen=True)
class ProjectedCase(Case):
    """Attention on q, k and v that come from a linear layer, as in a model. Its weight is the identity.

    So each call has a q and a k of its own to rotate in place, and the layer's bias gets attention's column sums.
    """

    bias: Tensor | None = None
    """Of q, k and v together."""

    def learned(self) -> dict[str, Tensor]:
        return super().learned() | ({} if self.bias is None else {"projection_bias": self.bias})

    def call(self, function: Callable[..., Any]) -> tuple[Tensor, ...]:
        projected = {name: self.arguments[name] for name in "qkv"}
        widths = {name: x[0, 0].numel() for name, x in projected.items()}
        parts = [None] * 3 if self.bias is None else self.bias.split(list(widths.values()))
        biases = dict(zip("qkv", parts, strict=True))
        for names in ("qkv",) if projected["q"].shape[1] == projected["k"].shape[1] else ("q", "kv"):
            x = torch.cat([projected[name] for name in names], 2).flatten(2)
            weights = torch.eye(x.shape[2], dtype=x.dtype, device=x.device).split([widths[name] for name in names])
            for name, out in zip(names, Matmul().linears(x, weights, [biases[name] for name in names]), strict=True):
                projected[name] = out.view(projected[name].shape)
        return Case(self.op, self.arguments | projected).call(function)


class SampleCase(Case):
    """Its output is token ids, which are compared exactly."""

    def results(self, function: Callable[..., Any]) -> dict[str, Tensor]:
        (samples,) = self.call(function)
        return {"a bit of a sample": (samples[:, None] >> torch.arange(24, device=samples.device) & 1).float()}


def disagreement(function: Callable[..., Any], case: Case, oracle: Callable[..., Any] | None = None) -> str | None:
    """How `function` differs from the oracle (by default the reference) on this case, or None."""
    tolerance = TOLERANCE[next(iter(case.arguments.values())).dtype]
    # A run or its caller may have allowed TF32, with which the reference itself would miss fp32's tolerance.
    with patched(torch.backends.cuda.matmul, "fp32_precision", "ieee"):
        results, of_oracle = case.results(function), case.results(oracle or getattr(reference, case.op))
    for name, expected in of_oracle.items():
        got = results[name]
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return f"{name} is {got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}"
        if expected.numel():
            error = float((got - expected).abs().max() / expected.abs().max().clamp(min=1))
            if not error <= tolerance:
                return f"{name} is off by {error:.2g}"
    return None


def failure(function: Callable[..., Any], case: Case, oracle: Callable[..., Any] | None = None) -> str | None:
    """The `disagreement`, or the error if the case does not run at all."""
    try:
        return disagreement(function, case, oracle)
    except Exception as error:  # a compiler or driver may raise anything
        return f"{type(error).__name__}: {error}"


def _two_copies(query_index: Tensor, key_index: Tensor, radius: int | None) -> Visibility:
    """A short document and a long one. Each is a clean text and then a noisy one, in blocks of four."""
    short = key_index.shape[1] // 16
    long = key_index.shape[1] // 2 - short

    def fields(index: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        document = (index >= 2 * short).int()
        within, length = index - 2 * short * document, short + (long - short) * document
        noisy = (within >= length).int()
        position = within - noisy * length
        return document, position // 4 * 2 + 1 - noisy, position, noisy

    query_document, query_rank, query_position, _ = fields(query_index)
    key_document, key_rank, key_position, private = fields(key_index)
    window = None if radius is None else Window(radius, query_position, key_position)
    return Visibility(query_document, query_rank, key_document, key_rank, window=window, key_private=private)


class Cases:
    """Builds cases on one device and in one type, leaving torch's global generator alone."""

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, seed: int = 0):
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(seed)

    def floats(self, *shape: int, std: float = 1.0) -> Tensor:
        count = math.prod(shape)
        values = torch.randn(min(count, _MOST_DRAWN), generator=self.generator, dtype=torch.float32, device="cpu") * std
        values = values.to(self.device, self.dtype)
        if count > _MOST_DRAWN:
            values = values.repeat(-(-count // _MOST_DRAWN))[:count]
        return values.view(shape).clone().requires_grad_()

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        values = torch.randint(low, high, shape, generator=self.generator, dtype=torch.int32, device="cpu")
        return values.to(self.device)

    def drop(self, p: float, *shape: int) -> Dropout | None:
        ids = dropout_ids(self.integers(0, 2**24, *shape), self.integers(0, 2**24, *shape), stream=5)
        keys = torch.tensor([0, dropout_key(1, 2, "case")], device="cpu").to(self.device)
        return Dropout(p, keys[1], ids, offset=3) if p else None

    def linear(self, rows: int = 37, inputs: int = 45, outputs: int = 83, *, bias: bool = True) -> Case:
        x = self.floats(rows, inputs)
        weight = self.floats(outputs, inputs, std=inputs**-0.5)
        return Case("linear", {"x": x, "weight": weight, "bias": self.floats(outputs) if bias else None})

    def linears(self, rows: int = 37, inputs: int = 45, outputs: int = 83, *, bias: bool = True) -> Case:
        layers = [self.linear(rows, inputs, outputs + extra, bias=bias).arguments for extra in range(3)]
        weights, biases = ([layer[name] for layer in layers] for name in ("weight", "bias"))
        return Case("linears", {"x": layers[0]["x"], "weights": weights, "biases": biases})

    def grouped_linears(self, inputs: int = 45, outputs: int = 83, *, transposed: bool = False) -> Case:
        """Groups of odd sizes, of which one is empty."""
        ends = torch.tensor([3, 3, 150, 151, 170], dtype=torch.int32, device="cpu").to(self.device)
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        weights = [self.floats(len(ends), *shape, std=inputs**-0.5) for _ in range(2)]
        arguments = {"x": self.floats(170, inputs), "weights": weights, "ends": ends, "transposed": transposed}
        return Case("grouped_linears", arguments)

    def embedding(self, rows: int = 37, channels: int = 45, vocabulary: int = 23) -> Case:
        ids = self.integers(0, vocabulary, rows).long()
        return Case("embedding", {"table": self.floats(vocabulary, channels), "ids": ids})

    def dropout(self, rows: int = 19, channels: int = 75, *, p: float = 0.2) -> Case:
        return Case("dropout", {"x": self.floats(rows, channels), "drop": self.drop(p, rows)})

    def dropout_add(self, rows: int = 19, channels: int = 75, *, p: float = 0.2, bias: bool = True) -> Case:
        added = {"bias": self.floats(channels) if bias else None, "residual": self.floats(rows, channels)}
        return Case("dropout_add", self.dropout(rows, channels, p=p).arguments | added)

    def norm(self, rows: int = 19, channels: int = 75, *, rms: bool = False, bias: bool = True) -> Case:
        x = self.floats(rows, channels)
        weight = self.floats(channels)
        shift = self.floats(channels)
        return Case("norm", {"x": x, "weight": weight, "bias": shift if bias else None, "eps": 1e-5, "rms": rms})

    def dropout_add_norm(
        self, rows: int = 19, channels: int = 75, *,
        rms: bool = False, norm_bias: bool = True, post_norm: bool = False, **adding: Any,
    ) -> Case:  # fmt: skip
        """`adding` goes to `dropout_add`."""
        added = self.dropout_add(rows, channels, **adding).arguments
        norm = {"weight": self.floats(channels), "norm_bias": self.floats(channels) if norm_bias else None}
        return Case("dropout_add_norm", added | norm | {"eps": 1e-5, "rms": rms, "post_norm": post_norm})

    def activation(
        self, rows: int = 19, channels: int = 75, *,
        kind: str = "gelu", p: float = 0.2, bias: bool = True, gate: bool = False,
    ) -> Case:  # fmt: skip
        x = self.floats(rows, channels, std=2)
        optional = {"bias": self.floats(channels) if bias else None, "gate": None}
        if gate:  # As the halves of one product.
            pair = torch.cat((x, self.floats(rows, channels)), 1).detach()
            x, optional["gate"] = (half.requires_grad_() for half in pair.chunk(2, 1))
        return Case("activation", {"x": x, "kind": kind, "drop": self.drop(p, rows)} | optional)

    def attention(
        self,
        batch: int = 2,
        queries: int = 37,
        keys: int = 71,
        heads: int = 2,
        size: int = 16,
        *,
        terms: str = "none",
        pattern: str = "mixed",
        p: float = 0.2,
        group: int = 1,
        radius: int | None = None,
    ) -> Case:
        """`terms`: none, offset, relative or segments. `pattern`: full, causal, packed or mixed.

        Under the first three, queries stand at the last keys' positions. Under "mixed" the last quarter is
        scattered, ranks are random, and some rows are padding or see nothing.
        With position terms "none" there are two more: "private" is "mixed" with half the keys private, and "copies"
        is block diffusion's, in two documents.
        `group` query heads read one key-value head, and `radius` is a sliding window's.
        """
        q = self.floats(batch, queries, heads, size)
        k, v = (self.floats(batch, keys, heads // group, size) for _ in range(2))
        position = torch.arange(keys - queries, keys, dtype=torch.int32, device=self.device).repeat(batch, 1)
        if pattern in ("mixed", "private"):
            position[:, queries - queries // 4 :] = self.integers(0, keys, batch, queries // 4).sort().values
        scoring = {
            "visibility": self._visibility(pattern, position, keys, radius),
            "scale": size**-0.5,
            "terms": self._terms(terms, position, (batch, keys, heads, size)),
            "drop": self.drop(p, batch, queries),
        }
        return Case("attention", {"q": q, "k": k, "v": v} | scoring)

    def projected(self, case: Case, *, rotary: bool, bias: bool) -> Case:
        """A case of attention, as a `ProjectedCase`."""
        q, k = case.arguments["q"], case.arguments["k"]
        by_length = {x.shape[1]: self.rotation(len(x), x.shape[1], x.shape[3]) for x in (q, k) if rotary}
        rotations = {"rotations": (by_length[q.shape[1]], by_length[k.shape[1]])} if rotary else {}
        shift = self.floats((q.shape[2] + 2 * k.shape[2]) * q.shape[3], std=0.5) if bias else None
        return ProjectedCase(case.op, case.arguments | rotations, bias=shift)

    def rotation(self, batch: int, length: int, size: int) -> Rotation:
        frequencies = torch.logspace(0, -4, size // 2, dtype=torch.float32, device="cpu").to(self.device)
        return Rotation(self.integers(0, 8192, batch, length), frequencies)

    def _visibility(self, pattern: str, position: Tensor, keys: int, radius: int | None) -> Visibility:
        if pattern == "private":
            mixed = self._visibility("mixed", position, keys, radius)
            return replace(mixed, key_private=self.integers(0, 2, len(position), keys))
        index = torch.arange(keys, dtype=torch.int32, device=self.device).repeat(len(position), 1)
        if pattern == "copies":
            return _two_copies(position, index, radius)
        fields: list[Tensor] = []
        for at in (position, index):
            if pattern == "mixed":
                fields += [self.integers(-1, 9, *at.shape).clamp(max=1), self.integers(-3, 9, *at.shape)]
            else:
                document = at // max(1, keys // 3) if pattern == "packed" else torch.zeros_like(at)
                fields += [document, torch.zeros_like(at) if pattern == "full" else at]
        if pattern == "mixed":
            fields[1] = fields[1] - 1
        window = None
        if radius is not None:
            # Each packed document counts its own positions. Mixed keys are only roughly in order.
            if pattern == "packed":
                position, index = (at % max(1, keys // 3) for at in (position, index))
            if pattern == "mixed":
                index = index + self.integers(-5, 6, *index.shape)
            window = Window(radius, position, index)
        return Visibility(fields[0], fields[1], fields[2], fields[3], window=window)

    def _terms(self, kind: str, position: Tensor, key_shape: tuple[int, ...]) -> PositionBias:
        (batch, keys, heads, size), queries = key_shape, position.shape[1]
        if kind == "none":
            return None
        if kind == "offset":
            return T5RelativeBias(self.floats(9, heads), self.integers(0, 9, 21).long(), 12, position)
        u, v, w = (self.floats(heads, size, std=0.5) for _ in range(3))
        tables = self.floats(2, keys + max(keys, queries), heads, size)
        direction = torch.arange(1, batch + 1, dtype=torch.int32, device=self.device) % 2
        if kind == "relative":
            return XLNetRelativeBias(u, v, tables, direction, keys, position)
        segments = (self.integers(0, 3, batch, queries), self.integers(0, 3, batch, keys))
        return XLNetRelativeBias(u, v, tables, direction, keys, position, w, self.floats(2, heads, size), *segments)

    def rotary(
        self, batch: int = 2, length: int = 19, heads: int = 2, size: int = 16, *,
        group: int = 1, norm: bool = False, queries: int | None = None,
    ) -> Case:  # fmt: skip
        """q, k and v are slices of one product. Given a number of `queries`, q is apart, with positions of its own."""
        counts = [heads, heads // group, heads // group]
        product = self.floats(batch, length, sum(counts), size).detach()
        q, k, v = (x.requires_grad_() for x in product.split_with_sizes(counts, 2))
        query_rotation = key_rotation = self.rotation(batch, length, size)
        if queries is not None:
            q = self.floats(batch, queries, heads, size)
            query_rotation = self.rotation(batch, queries, size)
        norms = {"q_weight": self.floats(size), "k_weight": self.floats(size), "eps": 1e-2} if norm else {}
        rotations = {"query_rotation": query_rotation, "key_rotation": key_rotation}
        return Case("rotary", {"q": q, "k": k, "v": v} | rotations | norms)

    def linear_cross_entropy(
        self, rows: int = 21, channels: int = 24, vocabulary: int = 203, *, bias: bool = True, **options: Any
    ) -> Case:
        """`options` go to the op: vocab, label_smoothing, unsmoothed, z_loss."""
        ids = options["vocab"].size if options.get("vocab") else vocabulary
        labels = self.integers(-ids // 4, ids, rows).long()
        if options.get("unsmoothed") is not None:
            labels = labels.masked_fill(labels == options["unsmoothed"], -1)
        targets = {"labels": labels, "loss_weights": self.integers(0, 4, rows).float() / 2}
        layer = self.linear(rows, channels, vocabulary, bias=bias).arguments
        return Case("linear_cross_entropy", layer | targets | options)

    def linear_distillation(self, rows: int = 21, vocabulary: int = 203, *, unknown: int = 3, **options: Any) -> Case:
        """The teacher is wider, and lacks so many `unknown` ids. `options` go to `linear_cross_entropy`."""
        arguments = self.linear_cross_entropy(rows, 8, vocabulary, **options).arguments
        x, weight, bias = (each.detach() for each in self.linear(rows, 16, vocabulary).arguments.values())
        size = max(1, (options["vocab"].size if options.get("vocab") else vocabulary) - unknown)
        teacher = TeacherLogits(3 * x, weight, bias, size, 2.0, self.integers(0, 4, rows).float() / 2)
        return Case("linear_distillation", arguments | {"teacher": teacher})

    def linear_sample(self, rows: int = 21, vocabulary: int = 203, vocab: VocabShard | None = None) -> Case:
        """The logits are small multiples of a quarter, which no type rounds."""
        shapes = {"x": (rows, 8), "weight": (vocabulary, 8), "bias": (vocabulary,)}
        layer = {name: self.integers(-2, 3, *shape).to(self.dtype) / 2 for name, shape in shapes.items()}
        noise = self.drop(0.5, rows)
        assert noise
        return SampleCase("linear_sample", layer | {"key": noise.key, "ids": noise.ids, "vocab": vocab})

    def lstm(
        self, batch: int = 3, steps: int = 5, cell: int = 21, projection: int = 10, *, clip: float | None = 0.7
    ) -> Case:
        tensors = {
            "gates_x": self.floats(steps, batch, 4 * cell),
            "recurrent_weight": self.floats(4 * cell, projection, std=projection**-0.5),
            "projection_weight": self.floats(projection, cell, std=3 * cell**-0.5),
            "h0": self.floats(batch, projection),
            "c0": self.floats(batch, cell),
            "lengths": self.integers(steps // 2, steps + 1, batch),
        }
        return Case("lstm", tensors | {"cell_clip": clip, "proj_clip": clip})
