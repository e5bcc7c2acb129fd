"""Weight files of other programs, read a tensor at a time and without running any code of theirs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from maskwork.errors import UserError, require
from maskwork.io.files import read_json


class WeightFiles:
    """The state dict in safetensors, torch or HDF5 files. Shapes are known at once, and values read on demand."""

    def __init__(self, path: Path) -> None:
        """`path` is a weight file, or a folder of them."""
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._stacks: dict[str, list[list[Callable[[], Tensor]]]] = {}
        for file in [path] if path.is_file() else _weight_files(path):
            if not file.is_file():
                raise UserError(f"The weight file {file} is missing.")
            add_by_suffix = {".safetensors": self._add_safetensors, ".hdf5": self._add_hdf5}
            add_by_suffix.get(file.suffix, self._add_torch)(file)

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> Tensor:
        return self._as_float(name, self._readers[name]())

    def row(self, name: str, index: int) -> Tensor:
        """`self[name][index]`, for which only that is read."""
        if name in self._stacks:
            return torch.cat([self._as_float(name, read()) for read in self._stacks[name][index]])
        return self._as_float(name, self._readers[name]()[index])

    def _as_float(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            raise UserError(f"{self.path} holds {name} as {tensor.dtype}. Quantised weights cannot be imported.")
        return tensor.float()

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise UserError(f"{self.path} lacks the tensor {name}.")
        return self.shapes[name]

    def rename(self, new_name: Callable[[str], str]) -> None:
        shapes, readers = self.shapes, self._readers
        self.shapes, self._readers = {}, {}
        for name, shape in shapes.items():
            self._add(new_name(name), shape, readers[name])

    def replace(self, name: str, tensor: Tensor) -> None:
        self.shapes[name] = tuple(tensor.shape)
        self._readers[name] = lambda: tensor

    def stack(self, name: str, rows: Sequence[Sequence[str]]) -> None:
        """Keep tensors of one shape as one, `name`, unless that is there. Each of its rows is some of them, joined."""
        if name in self or not rows:
            return
        first, shape = rows[0][0], self.shape(rows[0][0])
        for piece in chain.from_iterable(rows):
            if self.shape(piece) != shape:
                raise UserError(f"{self.path}: {piece} is {self.shapes[piece]}, but {first} is {shape}.")
            del self.shapes[piece]
        self._stacks[name] = [[self._readers.pop(piece) for piece in row] for row in rows]
        stacked = (len(rows), len(rows[0]) * shape[0], *shape[1:])
        self._add(name, stacked, lambda: torch.stack([self.row(name, index) for index in range(len(rows))]))

    def alias(self, name: str, of: str) -> None:
        """Let the tensor `of` stand in for `name`, if only the former is there."""
        if name not in self and of in self:
            self.shapes[name], self._readers[name] = self.shapes[of], self._readers[of]

    def tie(self, copy: str, original: str) -> None:
        """Keep two tensors that must be equal as one, `original`. The files may hold either, or both."""
        if copy not in self:
            return
        if original in self and not (
            self.shapes[copy] == self.shapes[original]
            and torch.allclose(self[copy], self[original], rtol=0, atol=0, equal_nan=True)
        ):
            raise UserError(f"Its tensor {copy} differs from {original}, and only a model that ties them is supported.")
        self.alias(original, copy)
        del self.shapes[copy], self._readers[copy]

    def _add(self, name: str, shape: tuple[int, ...], reader: Callable[[], Tensor]) -> None:
        if name in self:
            raise UserError(f"{self.path} holds the tensor {name} twice, in two files or under an older name too.")
        self.shapes[name], self._readers[name] = shape, reader

    def _add_safetensors(self, file: Path) -> None:
        def read(name: str) -> Tensor:
            with safe_open(file, "pt") as tensors:
                tensor: Tensor = tensors.get_tensor(name)
                return tensor

        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    self._add(name, tuple(tensors.get_slice(name).get_shape()), partial(read, name))
        except SafetensorError as error:
            raise UserError(f"The weight file {file} is damaged or cut short: {error}") from error

    def _add_torch(self, file: Path) -> None:
        with file.open("rb") as opened:
            zipped = opened.read(2) == b"PK"
        try:
            state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
        except Exception as error:  # anything may come out of a damaged pickle
            raise UserError(
                f"The weight file {file} is damaged, cut short, or holds more than tensors ({type(error).__name__})."
            ) from error
        if not isinstance(state, dict) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
            raise UserError(f"The weight file {file} is not a dictionary of tensors.")
        for name, tensor in state.items():
            self._add(name, tuple(tensor.shape), tensor.detach)

    def _add_hdf5(self, file: Path) -> None:
        h5py = require("h5py", extra="elmo", purpose="Reading ELMo's weights")

        def add(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual:
                self.replace(name, torch.from_numpy(item[...]))

        try:
            with h5py.File(file, "r") as opened:
                opened.visititems(add)
        except (OSError, RuntimeError, KeyError) as error:
            raise UserError(f"The weight file {file} is damaged or cut short: {error}") from error


def _weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights, in transformers' order of preference, or else the only candidate."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / Path(file).name for file in sorted(set(read_json(index).get("weight_map", {}).values()))]
    for pattern in ("*weights*.hdf5", "*.safetensors", "*.bin"):
        if len(files := sorted(folder.glob(pattern))) == 1:
            return files
    raise UserError(f"{folder} has no weight file: model.safetensors, pytorch_model.bin or weights.hdf5.")
