"""`StateDictAdapter`: how one architecture's tensors and options correspond to ours, in both directions.

An adapter accounts for everything in a model's files, and importing refuses whatever is left over. An option is either
read in `from_hf_config` or listed as `inert`. A tensor is one of the `entries`, the `copies` or the `buffers`, or
belongs to a head that is left out with a warning.

To add an architecture, subclass it in a file like `gpt.py`, list the class in `__init__.py`, and name it in its
family's `ModelSpec`. Its tokenizer, special tokens and generation settings need no code.

Throughout, `hf_name` is a tensor's name in the other program, and `name` that of a parameter here.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor

from maskwork.batch import Batch
from maskwork.checkpoint.hf.config import HFConfig
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.config import ModelConfig
from maskwork.errors import UserError


class Entry:
    """One tensor of the other program: our parameters `names`, joined along `dim`, perhaps transposed and reshaped."""

    def __init__(
        self, hf_name: str, *names: str, dim: int = 0, transposed: bool = False, hf_shape: tuple[int, ...] = ()
    ) -> None:
        self.hf_name, self.names = hf_name, names
        self.dim, self.transposed, self.hf_shape = dim, transposed, hf_shape

    def to_hf(self, parts: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(list(parts), self.dim) if len(parts) > 1 else parts[0]
        if self.transposed:
            joined = joined.mT
        return joined.reshape(self.hf_shape or joined.shape).contiguous()

    def shape_in_hf(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """That of `to_hf`. Joining meta tensors to find it would import torch's compiler, which takes seconds."""
        joined = self._joined_shape(shapes)
        return self.hf_shape or (_transposed(joined) if self.transposed else joined)

    def from_hf(self, tensor: Tensor, shapes: Sequence[tuple[int, ...]]) -> dict[str, Tensor]:
        """The inverse of `to_hf`: our parameters by name, given the shape of each."""
        shape, sizes = self._joined_shape(shapes), [part[self.dim] for part in shapes]
        joined = tensor.reshape(_transposed(shape)).mT if self.transposed else tensor.reshape(shape)
        return dict(zip(self.names, joined.split(sizes, self.dim), strict=True))

    def _joined_shape(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        shape = list(shapes[0])
        shape[self.dim] = sum(part[self.dim] for part in shapes)
        return tuple(shape)


def _transposed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of a matrix, or of each in a stack."""
    return (*shape[:-2], shape[-1], shape[-2])


def modules(names: Mapping[str, str], hf_scope: str = "", scope: str = "", transposed: bool = False) -> Iterator[Entry]:
    """Entries for the weight and the bias of each module. `names` maps the other program's names to ours."""
    for hf_name, name in names.items():
        yield Entry(f"{hf_scope}{hf_name}.weight", f"{scope}{name}.weight", transposed=transposed)
        yield Entry(f"{hf_scope}{hf_name}.bias", f"{scope}{name}.bias")


Family = TypeVar("Family", bound=ModelConfig)


class StateDictAdapter(ABC, Generic[Family]):
    """All that import, export and `align` know of one architecture of another program."""

    model_type: ClassVar[str]
    """Its key in `ADAPTERS`, and the `model_type` in its config.json."""
    file_format: ClassVar[Literal["transformers", "hdf5"]] = "transformers"
    hf_classes: ClassVar[dict[str, str]] = {}
    """Its class in transformers, for each value of `model.head`."""
    head_tensors: ClassVar[dict[str, str]] = {}
    """A tensor that shows each of those heads to be in the files."""
    headless: ClassVar[str] = "none"
    """The `model.head` of files that have none of them."""
    other_heads: ClassVar[tuple[str, ...]] = ()
    """The modules of its heads that we lack, such as a token classifier."""
    hf_block: ClassVar[str]
    """The class of its transformer blocks, whose outputs `align` compares."""
    length_first: ClassVar[bool] = False
    """Whether those outputs are [length, rows, width]."""
    token_types: ClassVar[bool] = False
    """Whether it takes `token_type_ids`."""
    rotary: ClassVar[bool] = False
    """Whether it has rotary positions, and so no table that limits a row, and perhaps a window in some layers."""
    imposes_tokenizer: ClassVar[bool] = False
    """Whether `AutoTokenizer` splits text by this architecture's rules, whatever tokenizer.json says."""
    other_direction: ClassVar[dict[str, bool]] = {}
    """The option that makes it causal if it is not by nature, or the reverse. Not every architecture has one."""
    prefix: ClassVar[str] = ""
    """What the names of the backbone's tensors start with. The files of a bare backbone leave it out."""
    copies: ClassVar[dict[str, str]] = {}
    """Its tied tensors, each with the one that it must equal."""
    buffers: ClassVar[str] = "^$"
    """A pattern for the tensors that older files hold and transformers never loads."""
    inert: ClassVar[frozenset[str]] = frozenset()
    """Its options that change no output, beyond those of every architecture."""
    dropouts: ClassVar[dict[str, float]] = {}
    """Its options for the dropout that `model.dropout` stands for, each with its default."""
    fixed: ClassVar[dict[str, Any]] = {}
    """Its options of which only one value is supported, beyond those of every architecture."""

    @abstractmethod
    def entries(self, config: Family) -> Iterator[Entry]:
        """Every tensor that it may have, with any head. Callers skip those that a given model lacks."""

    @abstractmethod
    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        """The `model` settings of these files. It may put `tensors` into the form that `entries` describes."""

    @abstractmethod
    def to_hf_config(self, config: Family) -> dict[str, Any]:
        """The options in its configuration file that are particular to this architecture."""

    def in_files(self, hf_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """An entry's tensor as its files hold it."""
        yield hf_name, tensor

    def recognises(self, hf_config: HFConfig) -> bool:
        """Whether a configuration is of this architecture, although it does not name `model_type`."""
        return False

    def own_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Of a configuration file's options, those of the model that is imported."""
        return options

    def head_settings(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        """`model.head` and `model.labels`.

        Classifiers of sentences, of tokens and of choices have the same tensors, so only its class tells them apart.
        """
        present = [head for head, hf_name in self.head_tensors.items() if hf_name in tensors]
        named = [head for head in present if self.hf_classes[head] in (hf_config.get("architectures") or ())]
        plain = [head for head in present if self.head_tensors[head] != self.head_tensors.get("classify")]
        head = next(iter(named + plain), self.headless)
        if head != "classify":
            return {"head": head}
        names, count = hf_config.get("id2label") or {}, tensors.shape(self.head_tensors[head])[0]
        if names and set(names) != set(map(str, range(count))):
            raise UserError(f"Its id2label does not number its {count} classes from 0: it has {', '.join(names)}.")
        return {"head": head, "labels": tuple(str(names.get(str(n), f"LABEL_{n}")) for n in range(count))}

    def class_name(self, config: Family) -> str:
        return self.hf_classes[config.head]

    def default_tokenizer(self, config: Family) -> str | None:
        """The hub model whose tokenizer this model is known to use, if it is published without one."""
        return None

    def token_ids(self, named: Mapping[str, int]) -> dict[str, int | None]:
        """The ids of special tokens that go into config.json, given the tokenizer's by role."""
        start = named.get("bos", named.get("eos"))
        return {"pad_token_id": named.get("pad"), "eos_token_id": named.get("eos"), "bos_token_id": start}

    def hf_inputs(self, config: Family, batch: Batch, visible: Tensor) -> dict[str, Tensor]:
        """Its arguments for our batch, besides ids and token types. `visible` is [rows, queries, keys]."""
        if self.rotary:
            # It makes its own causal and windowed masks, so that `align` checks ours.
            return {"attention_mask": batch.inputs.document >= 0, "position_ids": batch.inputs.position.long()}
        # Only an additive mask is taken at its word.
        mask = torch.where(visible[:, None], 0.0, torch.finfo(torch.float32).min)
        return {"attention_mask": mask, "position_ids": batch.inputs.position.long()}
