"""The parameters that are not trained, and so lie outside ZeRO's buffers: what is loaded of them, and what is saved.

The device holds only the weights that the model computes with. What a later phase or an export needs beyond those lies
on the host, shared out over the replicas: the weights in fp32, and the optimizer's state of a tensor that has been
trained before.
"""

import math
from collections.abc import Mapping

import torch

from maskwork.engine import patches
from maskwork.engine.parameters import StageParameters
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.optim.flat_partition import Cuts, FlatPartition, ParamFragment
from maskwork.optim.optimizer import Optimizer
from maskwork.optim.update_rule import Setup


def frozen_weights(stage: StageParameters) -> list[FlatPartition]:
    """For each frozen parameter, the model's own weights; and this replica's share of them in fp32, which is saved."""
    mesh, found = stage.mesh, []
    for parameter in stage.frozen:
        spec = stage.spec(parameter)
        values, start = patches.local_weights(parameter, mesh.gradients.index)
        found.append(FlatPartition(values, [ParamFragment(spec, start, slice(0, len(values)), owned=False)], mesh))
        if spec.saved and stage.owns(spec) and (share := _cuts(spec, mesh).held_by(spec.gradient_group(mesh).index)):
            is_exact = values.dtype == torch.float32
            exact = values[share.start - start : share.stop - start] if is_exact else torch.zeros(len(share))
            found.append(FlatPartition(exact, [ParamFragment(spec, share.start, slice(0, len(share)), True)], mesh))
    return found


def resting_state(stage: StageParameters, specs: Mapping[str, ParamSpec], setup: Setup) -> FlatPartition:
    """Room for the optimizer's state of these frozen parameters of the whole model. The partition has no weights."""
    mesh, fragments, cuts, length = stage.mesh, [], {}, 0
    for spec in map(stage.spec, stage.frozen):
        if spec.name in specs:
            cuts[spec.name] = _cuts(spec, mesh)
            if share := cuts[spec.name].held_by(spec.gradient_group(mesh).index):
                fragments.append(ParamFragment(spec, share.start, slice(length, length + len(share)), stage.owns(spec)))
                length += len(share)
    partition = FlatPartition(torch.zeros(1).expand(length), fragments, mesh, cuts)
    Optimizer([partition], Setup(setup.settings, specs, setup.depths, torch.device("cpu")))  # It makes the state.
    return partition


def _cuts(spec: ParamSpec, mesh: Mesh) -> Cuts:
    """Equal shares, as ZeRO-3 cuts the model's own weights."""
    size = math.prod(spec.local_shape(mesh))
    return Cuts(size, 0, math.ceil(size / spec.gradient_group(mesh).size))
