"""The rules that update each weight from its own gradient alone, so that it is no matter where ZeRO cuts."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw

from maskwork.config import OptimizerConfig
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.ops.apex import fused_adam
from maskwork.optim.flat_partition import FlatPartition
from maskwork.optim.segments import Segment, Selection, in_whole_vectors
from maskwork.optim.update_rule import Footprint, Setup, Update, UpdateRule, local_size


class ElementwiseRule(UpdateRule):
    """Each kind of its state has a value per weight. It updates the parameters in `setup.specs`."""

    def __init__(self, partition: FlatPartition, setup: Setup) -> None:
        self.selection = Selection(partition, setup.specs, self.state, self.initial_state(setup.settings))
        self.on_cpu = partition.master.is_cpu

    @staticmethod
    def initial_state(settings: OptimizerConfig) -> float:
        return 0.0

    @abstractmethod
    def direction(self, segment: Segment, update: Update) -> None:
        """Move the state on, and overwrite the gradient with the direction."""

    def apply(self, update: Update) -> None:
        for number, whole in self.selection.segments_by(update.number_of):
            with in_whole_vectors([whole]) as segments:
                for segment in segments:
                    self.direction(segment, update._replace(number=number))
        self.selection.descend(update.rates)

    @classmethod
    def footprint(cls, held: Sequence[ParamSpec], everything: Sequence[ParamSpec], mesh: Mesh) -> Footprint:
        return Footprint({len(cls.state): local_size(held, mesh)})


class Sgd(ElementwiseRule):
    def direction(self, segment: Segment, update: Update) -> None:
        """The gradient itself."""


class Adagrad(ElementwiseRule):
    state = ("sum",)

    @staticmethod
    def initial_state(settings: OptimizerConfig) -> float:
        return settings.initial_accumulator

    def direction(self, segment: Segment, update: Update) -> None:
        _, grad, (squares,) = segment
        grad.div_(squares.addcmul_(grad, grad).sqrt().add_(1e-10))


class AdamW(ElementwiseRule):
    state = ("exp_avg", "exp_avg_sq")

    def direction(self, segment: Segment, update: Update) -> None:
        _, grad, (exp_avg, exp_avg_sq) = segment
        beta1, beta2 = update.settings.betas
        exp_avg.lerp_(grad, 1 - beta1)
        exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denominator = (
            torch.sqrt(exp_avg_sq, out=grad).div_(math.sqrt(1 - beta2**update.number)).add_(update.settings.eps)
        )
        torch.div(exp_avg, denominator, out=grad).div_(1 - beta1**update.number)

    def apply(self, update: Update) -> None:
        # The fused kernel takes one rate. A GPU would spend longer on a launch for each of many than on the update.
        # The two ways round differently, so all ranks choose alike, which keeps a tied tensor's copies equal.
        if (self.scales_by_rms or update.settings.layer_decay < 1) and not self.on_cpu:
            super().apply(update)
            return
        by_setting = defaultdict(list)
        for setting, segment in self.selection.segments_by(
            lambda part: (update.lr_and_weight_decay(part), update.number_of(part))
        ):
            by_setting[setting].append(segment)
        for ((lr, weight_decay), number), segments in by_setting.items():
            with in_whole_vectors(segments) as padded:
                _fused_adamw(padded, lr, weight_decay, update._replace(number=number))


class ScaledAdamW(AdamW):
    """AdamW with Adafactor's relative step size."""

    scales_by_rms = True


def _fused_adamw(segments: Sequence[Segment], lr: float, weight_decay: float, update: Update) -> None:
    settings = update.settings
    options: dict[str, Any] = {"lr": lr, "eps": settings.eps, "weight_decay": weight_decay}
    weights, grads, states = map(list, zip(*segments, strict=True))
    if weights[0].is_cuda and (apex_step := fused_adam()):
        for segment in segments:
            apex_step(*segment, update.number, betas=settings.betas, **options)
        return
    exp_avgs, exp_avg_sqs = map(list, zip(*states, strict=True))
    done = list(torch.full((len(weights),), update.number - 1.0, device=weights[0].device))
    beta1, beta2 = settings.betas
    options |= {"fused": True, "amsgrad": False, "maximize": False, "beta1": beta1, "beta2": beta2}
    adamw(weights, grads, exp_avgs, exp_avg_sqs, [], done, **options)
