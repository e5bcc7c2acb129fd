"""Parameters by name. They start without memory, and a rank gives memory only to those of its stage."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from maskwork.model_parallel.mesh import Axis, Mesh
from maskwork.model_parallel.param_spec import ParamSpec


@dataclass(frozen=True)
class ParamStore:
    """Makes parameters under a prefix. Asking twice for one name ties the two uses, even across stages."""

    tp_size: int = 1
    vocab_multiple: int = 1
    """A rank's share of the vocabulary is padded to a multiple of this."""
    prefix: str = ""
    specs: dict[str, ParamSpec] = field(default_factory=dict)
    by_name: dict[str, nn.Parameter] = field(default_factory=dict)

    def __truediv__(self, name: str) -> "ParamStore":
        """The same store under a longer prefix: `params / "norm"`."""
        return replace(self, prefix=self.name(name))

    def name(self, name: str) -> str:
        return f"{self.prefix}.{name}" if self.prefix else name

    def random(self, name: str, *shape: int, std: float, tp_dim: int | None = None) -> nn.Parameter:
        """A weight that starts normally distributed, and that weight decay applies to."""
        return self._make(ParamSpec(self.name(name), shape, _sharding(tp_dim), std, 0.0, decays=True))

    def matrix(self, name: str, outputs: int, inputs: int, std: float, tp_dim: int | None = None) -> nn.Parameter:
        """A `random` weight that is a linear map."""
        shape, sharding = (outputs, inputs), _sharding(tp_dim)
        return self._make(ParamSpec(self.name(name), shape, sharding, std, 0.0, decays=True, is_linear_map=True))

    def experts(
        self, name: str, count: int, width: int, hidden: int, std: float, transposed: bool = False
    ) -> nn.Parameter:
        """A linear map from `hidden` to `width` for each expert, or with `transposed` one from `width` to `hidden`.

        Both are stored as [count, width, hidden]. So a rank's experts are rows of a box, and its part of their width
        is a run of columns.
        """
        spec = ParamSpec(self.name(name), (count, width, hidden), {"expert": 0, "tensor": 1}, std, 0.0, decays=True)
        return self._make(replace(spec, is_linear_map=True, is_transposed=transposed))

    def constant(self, name: str, *shape: int, value: float = 0.0, tp_dim: int | None = None) -> nn.Parameter:
        """A bias or a norm's gain, which weight decay leaves alone."""
        return self._make(ParamSpec(self.name(name), shape, _sharding(tp_dim), 0.0, value, decays=False))

    def by_token(self, name: str, *shape: int, std: float | None = None) -> nn.Parameter:
        """A table with a row for each token id, shared out by rows and padded. Without `std` it is a bias."""
        spec = ParamSpec(self.name(name), shape, _sharding(0), std or 0.0, 0.0, std is not None, self.vocab_multiple)
        return self._make(replace(spec, is_by_token=True))

    def used_by(self, module: nn.Module) -> list[str]:
        """The names of a module's parameters."""
        used = {id(parameter) for parameter in module.parameters()}
        return [name for name, parameter in self.by_name.items() if id(parameter) in used]

    def freeze(self, names: Iterable[str], saved: bool = True) -> None:
        """Keep these parameters as they are loaded. Call it before an engine takes the model."""
        for name in names:
            self.specs[name] = replace(self.specs[name], trainable=False, saved=saved and self.specs[name].saved)
            self.by_name[name].requires_grad_(False)

    def share_out_experts(self, mesh: Mesh) -> None:
        """Cut each stack of experts down to one rank's. A model is built with all. Call it before they have memory."""
        for name, spec in self.specs.items():
            if spec.is_by_expert:
                share = torch.empty(spec.local_shape(mesh), device="meta")
                torch.utils.swap_tensors(self.by_name[name], nn.Parameter(share, spec.trainable))

    def allocate(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        """Give zeroed memory to a module's parameters, keeping ties."""
        for parameter in module.parameters():
            if parameter.is_meta:
                zeros = torch.zeros(parameter.shape, device=device, dtype=dtype)
                torch.utils.swap_tensors(parameter, nn.Parameter(zeros, parameter.requires_grad))
        for owner in module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                setattr(owner, name, buffer.to(device))

    def _make(self, spec: ParamSpec) -> nn.Parameter:
        if spec.name not in self.specs:
            self.specs[spec.name] = spec
            shape = spec.local_shape(Mesh({"tensor": self.tp_size}))
            self.by_name[spec.name] = nn.Parameter(torch.empty(shape, device="meta"))
        return self.by_name[spec.name]


def _sharding(tp_dim: int | None) -> dict[Axis, int]:
    return {} if tp_dim is None else {"tensor": tp_dim}
