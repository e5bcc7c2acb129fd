"""What a run's step holds beside the model, known from the settings alone: for planning, and for choosing kernels."""

from typing import NamedTuple

from maskwork.config import Config
from maskwork.models import build_model
from maskwork.models.forward_context import MAIN
from maskwork.models.layers.cost import Workload
from maskwork.models.model import Network
from maskwork.steps.registry import build_step


class OtherNetworks(NamedTuple):
    networks: dict[str, Network]
    """By name, whole and without memory. The engine cuts each into stages of equal cost."""
    shared: frozenset[str]
    """The names of their parameters that are the main model's own, and so are counted with that."""
    waiting: float
    """The elements that each of a replica's rows leaves on the last stage, from the pass before the step to its end."""


def other_networks(config: Config, work: Workload, tp_size: int = 1) -> OtherNetworks:
    """For a tensor group of this size. Raises `UserError` if that cannot share some layer."""
    model = build_model(config.model, tp_size, padded=True)
    own = frozenset(model.params.specs)
    step = build_step(config, model)
    networks = {name: network for name, network in step.networks.items() if name != MAIN}
    used = {name for other, _ in networks.values() for name in model.params.used_by(other)}
    return OtherNetworks(networks, own & used, step.waiting(work))
