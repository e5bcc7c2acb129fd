"""Linear layers: replicated, column-parallel and row-parallel. Weights are [outputs, inputs], as in torch."""

from torch import Tensor, nn

from maskwork import ops
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.recomputation import cheap_from
from maskwork.model_parallel.tensor_parallel import GradSum, TensorParallel
from maskwork.ops.fp8 import Fp8Matmul


class Linear(nn.Module):
    """A linear layer of which every rank holds a copy."""

    weight_tp_dim: int | None = None
    bias_tp_dim: int | None = None
    takes_fp8 = False
    """Whether `train.fp8` applies to it. It does to the parallel layers, of which blocks are made."""

    def __init__(self, params: ParamStore, inputs: int, outputs: int, std: float, bias: bool = True) -> None:
        super().__init__()
        self.matmul: Fp8Matmul | None = None
        """Its products, where they are not the back end's."""
        self.weight = params.matrix("weight", outputs, inputs, std=std, tp_dim=self.weight_tp_dim)
        self.bias = params.constant("bias", outputs, tp_dim=self.bias_tp_dim) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return (self.matmul or ops).linear(x, self.weight, self.bias)

    def forward_no_bias(self, x: Tensor) -> Tensor:
        """The product alone, for a fused op that adds the bias."""
        return (self.matmul or ops).linear(x, self.weight, None)


class ColumnParallelLinear(Linear):
    """Each tensor rank computes a share of the outputs.

    Its input comes from `copy_to_tp_region`. The caller calls that, since several layers may share one input.
    """

    weight_tp_dim = bias_tp_dim = 0
    takes_fp8 = True


class RowParallelLinear(Linear):
    """Each tensor rank holds a share of the inputs, and the group sums the products."""

    weight_tp_dim = 1
    takes_fp8 = True

    def __init__(self, params: ParamStore, inputs: int, outputs: int, std: float, bias: bool = True) -> None:
        if inputs % params.tp_size:
            raise UserError(f"parallel.tensor={params.tp_size} must divide the {inputs} inputs of {params.prefix}.")
        super().__init__(params, inputs, outputs, std, bias)

    def forward(self, x: Tensor, tp: TensorParallel) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        """The sum, and the bias for a fused op to add: Megatron's `skip_bias_add`."""
        bias = None if self.bias is None else tp.sync_grad_in_sp(self.bias)
        return tp.reduce_from_tp_region(self.forward_no_bias(x)), bias


def project(x: Tensor, *layers: Linear) -> tuple[Tensor, ...]:
    """The outputs of several layers on one input."""
    return (layers[0].matmul or ops).linears(x, [layer.weight for layer in layers], [layer.bias for layer in layers])


def project_into_tp_region(
    x: Tensor, num_tokens: int, tp: TensorParallel, *layers: ColumnParallelLinear, bias: bool = True
) -> tuple[Tensor, ...]:
    """`copy_to_tp_region`, then `project`. The group sums the input's gradient while the weights' are computed."""
    weights, biases = [layer.weight for layer in layers], [layer.bias if bias else None for layer in layers]
    linears = (layers[0].matmul or ops).linears
    if tp.size == 1:
        return linears(x, weights, biases)
    grad_sum = GradSum(tp)
    copied = cheap_from(x, tp.copy_to_tp_region(x, num_tokens, grad_sum), lambda again: tp.gather(again, num_tokens))
    return linears(copied, weights, biases, grad_sum.start)


def give_matmul(model: nn.Module, matmul: Fp8Matmul | None) -> None:
    """Set the products of all the linear layers that take FP8."""
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.takes_fp8:
            layer.matmul = matmul
