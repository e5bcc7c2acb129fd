"""Layer normalisation."""

from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.recomputation import cheap
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.models.layers.base import Update


class Norm(nn.Module):
    """LayerNorm or, with `rms`, RMSNorm, which never has a bias. A `centred` one's gain is 1 + its weight."""

    def __init__(
        self, params: ParamStore, config: ModelConfig, rms: bool = False, bias: bool = True, centred: bool = False
    ) -> None:
        super().__init__()
        self.eps, self.rms, self.centred = config.norm_eps, rms, centred
        self.weight = params.constant("weight", config.width, value=0 if centred else 1)
        self.bias = params.constant("bias", config.width) if bias and not rms else None

    def forward(self, x: Tensor, tp: TensorParallel) -> Tensor:
        return ops.norm(x, *self._weight_and_bias(tp), self.eps, rms=self.rms)

    def fused_add_norm(
        self,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        drop: ops.Dropout | None,
        tp: TensorParallel,
        post_norm: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """`residual + dropout(x + bias)`, and its norm; or with `post_norm`, its norm twice."""
        return ops.dropout_add_norm(
            x, bias, residual, drop, *self._weight_and_bias(tp), self.eps, rms=self.rms, post_norm=post_norm
        )

    def after(self, residual: Tensor, update: Update | None, tp: TensorParallel) -> tuple[Tensor, Tensor]:
        """The hidden states with a pending update added, and their norm."""
        if update is None:
            total, normed = self.fused_add_norm(residual, None, None, None, tp)
        else:
            total, normed = self.fused_add_norm(update.values, update.bias, residual, update.drop, tp)
        return total, cheap(normed, lambda: self.forward(total, tp))

    def _weight_and_bias(self, tp: TensorParallel) -> tuple[Tensor, Tensor | None]:
        weight = tp.sync_grad_in_sp(self.weight)
        return 1 + weight if self.centred else weight, None if self.bias is None else tp.sync_grad_in_sp(self.bias)
