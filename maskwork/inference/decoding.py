"""Asking a model for the next token of each of many outputs, with a key-value cache or without."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from maskwork.batch import PADDING, Batch, Example, Integers, Tokens, to_device
from maskwork.distributed.cuda_graphs import Captured, Capturer
from maskwork.inference.runner import Runner
from maskwork.models import ForwardContext
from maskwork.models.cache import KeyValueCache
from maskwork.ops.fused.grouped import grouped_products_wait
from maskwork.rows import RowFormat

_UNSEEN_ON_A_GPU = 16
_WORTH_A_GRAPH = 8
"""New tokens. A capture costs the host about as much as a few plain steps."""
_TRIAL_STEPS = 4
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""Of a graph's logits against plain ones, as a share of their spread. Attention sums their keys in other tiles."""


class Decoder(ABC):
    """Gives the logits of each row's next token, [rows, vocabulary]. At first each prompt has one row."""

    unseen_steps = 1
    """How many steps a search may take before it looks at their tokens, for which the host must wait."""
    steady = False
    """Whether keeping a finished prompt's rows costs less than changing the number of rows."""

    def __init__(self, runner: Runner, rows: RowFormat, prompts: Sequence[Integers]) -> None:
        self.runner, self.rows, self.prompts = runner, rows, prompts
        self._prompt_of_row = list(range(len(prompts)))

    @abstractmethod
    def first(self) -> Tensor: ...

    @abstractmethod
    def after(self, tokens: Tensor, parents: list[int] | None) -> Tensor:
        """Each row goes on from a row of the last step, by default its own, with one of `tokens`, [rows, 1].

        The prompts that go on keep their order, and have equally many rows.
        """


class UncachedDecoder(Decoder):
    """Computes whole rows again at each step. It serves every model and every layout."""

    def first(self) -> Tensor:
        self._outputs: list[tuple[int, ...]] = [()] * len(self.prompts)
        return self._logits()

    def after(self, tokens: Tensor, parents: list[int] | None) -> Tensor:
        rows = parents or range(len(tokens))
        self._prompt_of_row = [self._prompt_of_row[row] for row in rows]
        self._outputs = [(*self._outputs[row], *token) for row, token in zip(rows, tokens.tolist(), strict=True)]
        return self._logits()

    def _logits(self) -> Tensor:
        prompts = (self.prompts[prompt] for prompt in self._prompt_of_row)
        examples = list(map(self.rows.to_continue, prompts, self._outputs))
        return torch.cat(self.runner.predictions(examples, lambda _, logits: logits.clone()))


class CachedDecoder(Decoder):
    """Computes only the newest tokens, on a whole model. From step to step, their batch is changed in place."""

    def __init__(self, runner: Runner, rows: RowFormat, prompts: Sequence[Integers], new_tokens: int) -> None:
        super().__init__(runner, rows, prompts)
        self.steady = runner.device.type == "cuda"
        self.unseen_steps = _UNSEEN_ON_A_GPU if self.steady else 1
        self._new_tokens, self._written = new_tokens, 0

    def first(self) -> Tensor:
        examples = [self.rows.to_continue(prompt, ()) for prompt in self.prompts]
        if not self.rows.has_decoder:
            length = max(len(example.inputs.ids) for example in examples)
            examples = [_padded_on_the_left(example, length) for example in examples]
        self._batch = self.runner.context(examples).batch
        self._cache = KeyValueCache(_width(self._batch) + self._new_tokens - 1, self.runner.device)
        return self._logits()

    def after(self, tokens: Tensor, parents: list[int] | None) -> Tensor:
        before = self._prompt_of_row
        self._cache.advance(_width(self._batch) - self.rows.provisional)
        self._written += 1
        if parents and parents != list(range(len(before))):
            self._reorder(parents)
        if reshaped := self._written == 1 or self._prompt_of_row != before:
            output = (0,) * self._written
            examples = [self.rows.to_extend(self.prompts[prompt], output) for prompt in self._prompt_of_row]
            self._batch = self.runner.context(examples).batch
            newest = self._batch.decoder or self._batch.inputs
        else:
            newest = self._batch.decoder or self._batch.inputs
            newest.rank.add_(1)
            newest.position.add_(1)
        newest.ids[:, :1].copy_(tokens)
        return self._step(reshaped)

    def _step(self, reshaped: bool) -> Tensor:
        return self._logits()

    def _reorder(self, parents: list[int]) -> None:
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(self._prompt_of_row))}
        self._prompt_of_row = [self._prompt_of_row[row] for row in parents]
        self._cache.keep_rows(to_device(np.array(parents), self.runner.device))
        if len(kept := [places[prompt] for prompt in dict.fromkeys(self._prompt_of_row)]) < len(places):
            self._cache.keep_sources(to_device(np.array(kept), self.runner.device))

    @torch.no_grad()
    def _logits(self) -> Tensor:
        ctx = ForwardContext(self._batch, self.runner.engine.tp, cache=self._cache)
        return self.runner.model.predict(ctx)[:, 0].float()


class GraphDecoder(CachedDecoder):
    """Captures a step over all of the cache's slots, and replays it for each later token."""

    _graph: Captured[Tensor] | None = None

    def _step(self, reshaped: bool) -> Tensor:
        if not reshaped:
            return self._graph.replay() if self._graph else self._logits()
        self._graph, self._cache.fixed = None, True
        capturer = Capturer(self.runner.device)
        with capturer.on_stream():
            logits = self._logits()
        try:
            self._graph = capturer.capture(self._logits)
        except RuntimeError as error:  # Such as a lack of memory. No kernel has run, so the cache is as it was.
            self.runner.graphs.give_up(f"failed: {error}")
        return logits


def decoder_for(runner: Runner, rows: RowFormat, prompts: Sequence[Integers], new_tokens: int, cached: bool) -> Decoder:
    """The fastest that this model, layout and device allow."""
    if not (cached and rows.cacheable and runner.whole):
        return UncachedDecoder(runner, rows, prompts)
    graphs = runner.graphs
    # Tensor peers communicate inside each layer.
    possible = runner.device.type == "cuda" and runner.mesh.tensor.size == 1 and new_tokens >= _WORTH_A_GRAPH
    if possible and runner.model.config.expert_count:
        possible = not grouped_products_wait(runner.device, runner.engine.dtype)
    if possible and graphs.setting != "off" and not graphs.tried:
        graphs.tried = True
        if problem := _try_graph(runner, rows, prompts[-2:]):
            graphs.give_up(problem)
    kind = GraphDecoder if possible and graphs.setting != "off" else CachedDecoder
    return kind(runner, rows, prompts, new_tokens)


def _try_graph(runner: Runner, rows: RowFormat, prompts: Sequence[Integers]) -> str | None:
    """What goes wrong when a graph takes the same few steps as a plain decoder, if anything does."""
    plain, graph = (kind(runner, rows, prompts, _WORTH_A_GRAPH) for kind in (CachedDecoder, GraphDecoder))
    expected, errors = plain.first(), []
    try:
        graph.first()
        for step in range(_TRIAL_STEPS):
            tokens = expected.topk(_TRIAL_STEPS).indices[:, step : step + 1]  # Not the same token each time.
            expected = plain.after(tokens, None)
            errors.append((graph.after(tokens, None) - expected).std() / expected.std())
        error = float(torch.stack(errors).max())
    except RuntimeError as failure:
        return f"failed: {failure}"
    if error <= _TOLERANCE[runner.engine.dtype] or expected.isnan().any():  # The search refuses a model's own NaN.
        return None
    return f"gave logits that differ from the plain ones by {error:.1e} of their spread"


def _width(batch: Batch) -> int:
    """Of the side whose keys and values grow."""
    return (batch.decoder or batch.inputs).ids.shape[1]


def _padded_on_the_left(example: Example, length: int) -> Example:
    """So that all rows' newest tokens share a column of the cache."""
    inputs, count = example.inputs, len(example.inputs.ids)

    def padded(values: Integers | int, fill: int = 0) -> Integers:
        return np.concatenate((np.full(length - count, fill), np.broadcast_to(values, count)))

    ids, rank, segment = padded(inputs.ids), padded(inputs.rank), padded(inputs.segment)
    tokens = Tokens(ids, rank, padded(0, PADDING), segment, position=padded(np.arange(count)))
    return replace(example, inputs=tokens, targets=example.targets + length - count)
