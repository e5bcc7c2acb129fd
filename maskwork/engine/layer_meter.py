"""The figures of `monitoring.layers_every`: each layer's gradient norm, weight norm and largest activation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskwork.distributed.collective import Collective
from maskwork.models import ForwardContext, Model
from maskwork.models.forward_context import MAIN, Probe
from maskwork.models.layers.base import Layer, States
from maskwork.optim.flat_partition import FlatPartition
from maskwork.optim.norms import norms
from maskwork.steps.hidden_states import LayerOutput, layer_outputs

Probes = Mapping[Layer, Sequence[Probe]]


class LayerFigures(NamedTuple):
    """By the layers' names. A tensor that several layers use counts in the first."""

    grad_norm: dict[str, float]
    weight_norm: dict[str, float]
    max_activation: dict[str, float]


class LayerMeter:
    """Measures the main network in the steps between `begin` and `end`. Any other step launches nothing for it.

    The probes and the tensor that they write to stay the same, so a measured pass can be a CUDA graph too.
    """

    def __init__(self, model: Model, partitions: Sequence[FlatPartition], device: torch.device) -> None:
        """`model` is the whole network, and `partitions` are this rank's share of its weights."""
        self._partitions, self._names = partitions, [layer.name for layer in model.layers]
        self._layer_of = {
            name: index
            for index, layer in reversed(list(enumerate(model.layers)))
            for name in model.params.used_by(layer)
        }
        self._trained = {self._names[at] for name, at in self._layer_of.items() if model.params.specs[name].trainable}
        self._outputs = layer_outputs(model)
        self._largest = torch.zeros(len(self._outputs), device=device)
        self._probes: tuple[Probes, Probes] | None = None
        """The step's own, and the same with ours."""
        self._measuring = False
        self._weight_norms, self._grad_norms = list[tuple[list[int], Tensor]](), list[tuple[list[int], Tensor]]()
        """Of this rank's parts of tensors, with the layer of each."""

    def begin(self) -> None:
        self._measuring = True
        self._largest.zero_()
        self._weight_norms, self._grad_norms = [self._norms(each, each.master) for each in self._partitions], []

    def probed(self, micro_batches: Sequence[ForwardContext]) -> Sequence[ForwardContext]:
        if not self._measuring:
            return micro_batches
        return [
            replace(ctx, probes=self._with_ours(ctx.probes)) if ctx.network == MAIN else ctx for ctx in micro_batches
        ]

    def see_gradients(self, partition: FlatPartition, clipped_by: float) -> None:
        """Before the update. The gradients are summed over ranks, and have been divided by `clipped_by`."""
        if self._measuring:
            layers, found = self._norms(partition, partition.grad)
            self._grad_norms.append((layers, found * clipped_by))

    def end(self, ranks: Collective) -> LayerFigures:
        """All ranks call it together. A step whose fp16 gradients overflowed has no norms of them."""
        if not self._measuring:
            return LayerFigures({}, {}, {})
        self._measuring = False
        own = self._squares(self._grad_norms), self._squares(self._weight_norms), self._largest.cpu().numpy()
        grads, weights, largest = ranks.all_reduce(own, lambda a, b: (a[0] + b[0], a[1] + b[1], np.maximum(a[2], b[2])))
        by_layer = zip(self._names, np.sqrt(grads).tolist(), strict=True)
        return LayerFigures(
            {name: norm for name, norm in by_layer if name in self._trained and self._grad_norms},
            dict(zip(self._names, np.sqrt(weights).tolist(), strict=True)),
            dict(zip(self._outputs, largest.tolist(), strict=True)),
        )

    def _with_ours(self, probes: Probes) -> Probes:
        if self._probes is None or self._probes[0] is not probes:
            ours: Probes = {
                output.part: [*probes.get(output.part, ()), partial(self._see_output, output, index)]
                for index, output in enumerate(self._outputs.values())
            }
            self._probes = probes, {**probes, **ours}
        return self._probes[1]

    @torch.no_grad()
    def _see_output(self, output: LayerOutput, index: int, states: States, ctx: ForwardContext) -> None:
        """Each rank looks only at the tokens that it holds."""
        real = ctx.tp.scatter(ctx.cp.share(output.real_tokens(ctx)).flatten())
        if len(real):
            largest, by_token = self._largest[index], output.stack.read(states).abs().amax(1)
            torch.maximum(largest, by_token.where(real, 0).amax(), out=largest)

    @torch.no_grad()
    def _norms(self, partition: FlatPartition, flat: Tensor) -> tuple[list[int], Tensor]:
        parts = {unit: part for unit, part in partition.owned_parts(flat).items() if unit.name in self._layer_of}
        found = torch.stack(norms(list(parts.values()))) if parts else torch.zeros(0)
        return [self._layer_of[unit.name] for unit in parts], found

    def _squares(self, parts: Sequence[tuple[list[int], Tensor]]) -> NDArray[np.float64]:
        squares = np.zeros(len(self._names))
        for layers, found in parts:
            np.add.at(squares, layers, np.square(found.tolist()))
        return squares
