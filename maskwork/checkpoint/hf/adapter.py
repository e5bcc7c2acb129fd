"""What a family's two-way table is made of."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from maskwork.checkpoint.hf.weight_files import ForeignTensors
from maskwork.config import ModelConfig
from maskwork.errors import UserError

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_python": "gelu",
}


@dataclass(frozen=True)
class Entry:
    """Their tensor is ours joined along `axis`, then perhaps transposed, then perhaps reshaped."""

    theirs: str
    ours: tuple[str, ...]
    transposed: bool = False
    shape: tuple[int, ...] | None = None
    axis: int = 0

    def to_theirs(self, ours: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(list(ours), self.axis) if len(ours) > 1 else ours[0]
        joined = joined.T if self.transposed else joined
        return joined.reshape(self.shape or joined.shape).contiguous()

    def to_ours(self, theirs: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
        """`shape` is that of each of ours."""
        joined = [size * len(self.ours) if dim == self.axis else size for dim, size in enumerate(shape)]
        return (theirs.reshape(joined[::-1]).T if self.transposed else theirs.reshape(joined)).chunk(
            len(self.ours), self.axis
        )


def tensor(theirs: str, ours: str, transposed: bool = False, shape: tuple[int, ...] | None = None) -> Entry:
    return Entry(theirs, (ours,), transposed, shape)


def modules(names: Mapping[str, str], theirs: str = "", ours: str = "", transposed: bool = False) -> Iterator[Entry]:
    """The weight and bias of each module. Entries for what a model lacks are dropped later."""
    for their_name, our_name in names.items():
        yield tensor(f"{theirs}{their_name}.weight", f"{ours}{our_name}.weight", transposed and "norm" not in our_name)
        yield tensor(f"{theirs}{their_name}.bias", f"{ours}{our_name}.bias")


def our_activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise UserError(f"The activation '{name}' is not supported; these are: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def their_activation(config: ModelConfig) -> str:
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)


def require_config(settings: Mapping[str, Any], **supported: Any) -> None:
    for key, value in supported.items():
        if settings.get(key, value) != value:
            raise UserError(f"Its configuration has {key}={settings[key]!r}; only {value!r} is supported.")


def classes_of(settings: Mapping[str, Any], count: int) -> tuple[str, ...]:
    names = settings.get("id2label") or {}
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


class StateDictAdapter:
    """One architecture of another program."""

    model_type: ClassVar[str]
    classes: ClassVar[dict[str, str]]
    """Their class for each of our heads."""
    prefix: ClassVar[str] = ""
    """Of the backbone's tensors; files of a bare backbone leave it out."""
    redundant: ClassVar[str] = "^$"
    """Matches their tensors that hold nothing of their own: tied copies and buffers."""

    def entries(self, config: ModelConfig) -> Iterator[Entry]:
        raise NotImplementedError

    def from_hf_config(self, settings: Mapping[str, Any], tensors: ForeignTensors) -> dict[str, Any]:
        raise NotImplementedError

    def to_hf_config(self, config: ModelConfig) -> dict[str, Any]:
        raise NotImplementedError

    def class_name(self, config: ModelConfig) -> str:
        return self.classes[config.head]
