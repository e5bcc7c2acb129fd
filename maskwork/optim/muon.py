"""Muon (Jordan and others, 2024): Nesterov momentum, orthogonalised. What is no hidden matrix is left to AdamW.

The momentum is elementwise, so it stays where ZeRO puts the weights. Only the orthogonalisation needs whole matrices:
see `matrix_exchange.py`.

The iterations magnify any difference between two layouts' gradients. So by default they round less than the gradients
were rounded: not at all in an fp32 run, and to TF32 on a GPU's tensor cores in a 16-bit run.
"""

import functools
import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from maskwork.config import OptimizerConfig
from maskwork.distributed.devices import tf32_products
from maskwork.distributed.precision import has_bf16
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.optim.elementwise import AdamW
from maskwork.optim.flat_partition import FlatPartition, ParamFragment
from maskwork.optim.matrix_exchange import MatrixExchange, batch_limit, matrices_of
from maskwork.optim.segments import Selection, in_whole_vectors
from maskwork.optim.update_rule import Footprint, Setup, Update, UpdateRule, local_size

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_SMALLEST_NORM = 1e-7
_TF32_TOLERANCE = 2e-2
"""Of a random matrix's result. TF32's own rounding comes to about a tenth of it."""
_DTYPES = {"auto": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16}
_SCALES = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}


class Muon(UpdateRule):
    """Its matrices are the linear maps below the head. Each expert's is one."""

    state = ("momentum", *AdamW.state)

    def __init__(self, partition: FlatPartition, setup: Setup) -> None:
        matrices = {name: spec for name, spec in setup.specs.items() if spec.is_linear_map and setup.depths.get(name)}
        others = {name: spec for name, spec in setup.specs.items() if name not in matrices}
        self._adamw = AdamW(partition, setup._replace(specs=others))
        self._selection = Selection(partition, matrices, ("momentum",))
        in_group = [matrices[name] for name in partition.cuts if name in matrices]
        self._exchange = MatrixExchange(partition, matrices_of(in_group), setup.tied, setup.stage_group(), setup.device)
        self._device = setup.device
        # The GPUs that have tensor cores for bf16 are those that have them for TF32.
        offered = setup.dtype != torch.float32 and has_bf16(setup.device)
        self._tf32_problem = tf32_problem(setup.device) if offered else None
        self._has_tf32 = offered and not self._tf32_problem

    def fallbacks(self, settings: OptimizerConfig) -> dict[str, str]:
        return {"muon_tf32": self._tf32_problem} if self._tf32_problem and settings.muon_precision == "auto" else {}

    def apply(self, update: Update) -> None:
        settings = update.settings
        self._adamw.apply(update)
        with in_whole_vectors(self._selection.segments()) as segments:
            if segments:
                grads, momenta = [each.grad for each in segments], [each.state[0] for each in segments]
                torch._foreach_lerp_(momenta, grads, 1 - settings.muon_momentum)
                torch._foreach_lerp_(grads, momenta, settings.muon_momentum)
        in_tf32 = self._has_tf32 and settings.muon_precision == "auto"
        with tf32_products(self._device, True) if in_tf32 else nullcontext():
            self._exchange.transform_gradients(orthogonalised, _DTYPES[settings.muon_precision])

        def rates(part: ParamFragment) -> tuple[float, float]:
            (rate, decay), shape = update.rates(part), part.spec.unit_shape
            return rate * _SCALES[settings.muon_scale](*(shape[::-1] if part.spec.is_transposed else shape)), decay

        self._selection.descend(rates)

    @staticmethod
    def keeps_apart(spec: ParamSpec) -> bool:
        return spec.is_linear_map

    @classmethod
    def footprint(cls, held: Sequence[ParamSpec], everything: Sequence[ParamSpec], mesh: Mesh) -> Footprint:
        matrices = [spec for spec in held if spec.is_linear_map]
        others = [spec for spec in held if not spec.is_linear_map]
        sharded = {1: local_size(matrices, mesh), len(AdamW.state): local_size(others, mesh)}
        # A batch, two of its iterates, and two square matrices for each of its members.
        return Footprint(sharded, workspace=5 * batch_limit(matrices_of(matrices)))


def orthogonalised(x: Tensor) -> Tensor:
    """A batch of matrices with their singular values brought near 1, by Newton-Schulz iterations. It overwrites `x`."""
    a, b, c = _COEFFICIENTS
    tall = x.shape[1] > x.shape[2]  # The Gram matrix is taken over the shorter side.
    x.div_(_frobenius_norms(x).clamp_(min=_SMALLEST_NORM))
    for _ in range(_ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial.mT, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


@functools.cache
def tf32_problem(device: torch.device) -> str | None:
    """Why this GPU's iterations in TF32 cannot stand for those in fp32, if they cannot."""
    wide = torch.randn(2, 256, 768, generator=torch.Generator().manual_seed(0)).to(device)
    for x in (wide, wide.mT.contiguous()):
        with tf32_products(device, False):
            expected = orthogonalised(x.clone())
        try:
            with tf32_products(device, True):
                difference = float((orthogonalised(x.clone()) - expected).norm() / expected.norm())
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        if not difference <= _TF32_TOLERANCE:
            return f"its iterations differ from those in fp32 by {difference:.2g}"
    return None


def _frobenius_norms(x: Tensor) -> Tensor:
    """[matrices, 1, 1]. A CPU goes by rows, to avoid the error of one long fp32 sum."""
    parts = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32) if x.is_cpu else x
    norms: Tensor = torch.linalg.vector_norm(parts, dim=(1, 2), keepdim=True)
    return norms.to(x.dtype)
