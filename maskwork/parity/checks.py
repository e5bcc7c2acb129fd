"""The comparisons, in the order in which a faulty port shows itself."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from maskwork.batch import Batch
from maskwork.checkpoint.exporting import export_model
from maskwork.checkpoint.hf import adapter_for
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import fill_model
from maskwork.config import OptimizerConfig
from maskwork.errors import UserError
from maskwork.model_parallel.mesh import Axis
from maskwork.models import ForwardContext, Model, build_model
from maskwork.models.layers.block import Block
from maskwork.models.registry import get_model_spec
from maskwork.parity.hf_reference import HFReference
from maskwork.parity.samples import TEXTS, sample_batches
from maskwork.training.optim.flat_partition import FlatPartition, ParamFragment
from maskwork.training.optim.optimizer import Optimizer

# A smaller eps would blow the rounding in a zero gradient up to a whole step.
_ADAMW = OptimizerConfig(name="adamw", lr=1e-5, eps=1e-6)


@dataclass(frozen=True)
class Check:
    name: str
    difference: float
    """The largest one: a count, or a share of the largest value."""
    tolerance: float
    where: str = ""

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance


def relative(ours: Tensor, theirs: Tensor, floor: float = 1e-12) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    ours, theirs = ours.detach(), theirs.detach()
    scale = float(theirs[theirs > -1e29].abs().max())
    return float(((ours - theirs).abs().max() / max(scale, floor)).nan_to_num(math.inf))


def align(saved: SavedModel, steps: int = 100) -> Iterator[Check]:
    """A model of transformers is loaded by it from its own files; any other goes through our export."""
    if saved.config.family == "elmo" or saved.config.head not in ("lm", "classify", "qa"):
        raise UserError(
            f"align needs a transformer with a language, classifying or plain span head; {saved.name} is not one."
        )
    with tempfile.TemporaryDirectory() as scratch:
        folder = saved.folder
        if saved.run_config or not (folder / "config.json").is_file():
            export_model(saved, folder := Path(scratch, "export"))
        pair = Pair(
            fill_model(build_model(saved.config), saved.weights, torch.device("cpu")), HFReference(folder, saved.config)
        )
        yield (names := pair.names())
        yield _tokens(saved, folder)
        if names.passed:
            batches = sample_batches(saved)
            yield pair.forward(batch := next(batches))
            yield from pair.loss_and_gradients(batch)
            yield from pair.training(islice(batches, steps))


def _tokens(saved: SavedModel, folder: Path) -> Check:
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    differing = [
        text
        for text in TEXTS
        if saved.bundle.tokenizer.encode(text).ids != theirs(text, add_special_tokens=False)["input_ids"]
    ]
    return Check("tokenised data", len(differing), 0, repr(differing[0]) if differing else "")


class Pair:
    def __init__(self, model: Model, peer: HFReference) -> None:
        self.model, self.peer, self.ours = model, peer, model.store.by_name
        self.theirs: dict[str, Tensor] = dict(peer.model.named_parameters())
        self.entries = [
            entry for entry in adapter_for(model.config).entries(model.config) if entry.ours[0] in self.ours
        ]
        # A tied tensor is listed once, under any one of its names.
        self.aliases: dict[str, Tensor] = dict(peer.model.named_parameters(remove_duplicate=False))

    def names(self) -> Check:
        matched = {entry.theirs: entry for entry in self.entries if entry.theirs in self.aliases}
        covered = {id(self.aliases[name]) for name in matched}
        problems = [
            *self.peer.missing,
            *(name for name, parameter in self.theirs.items() if id(parameter) not in covered),
            *(name for name in self.ours if not any(name in entry.ours for entry in matched.values())),
            *(
                name
                for name, entry in matched.items()
                if entry.to_theirs([self.ours[part].data for part in entry.ours]).shape != self.aliases[name].shape
            ),
        ]
        return Check("names and shapes", len(problems), 0, ", ".join(problems[:5]))

    @torch.no_grad()
    def forward(self, batch: Batch) -> Check:
        """Names the first layer that departs."""
        config = self.model.config.changed(head="none")
        store = self.model.store
        backbone = Model(config, get_model_spec(config.family).layers(store, config), store)
        outputs = [
            (layer.name, states[-1] if isinstance(layer, Block) and layer.decodes else states[0])
            for layer, states in backbone.trace(ForwardContext(batch))
            if isinstance(layer, Block) or layer.name == "embedding"
        ]
        differences = {
            name: relative(ours.view(theirs.shape), theirs)
            for (name, ours), theirs in zip(outputs, self.peer.layer_outputs(batch), strict=True)
        }
        differences["head"] = relative(
            self.model.predict(ForwardContext(batch))[batch.labels >= 0], self.peer.predict(batch)[0][batch.labels >= 0]
        )
        departing = [name for name, difference in differences.items() if difference > 1e-4]
        return Check("forward pass", max(differences.values()), 1e-4, f"first at {departing[0]}" if departing else "")

    def loss_and_gradients(self, batch: Batch, **options: Any) -> Iterator[Check]:
        yield Check("loss", relative(*self._backward(batch, **options)), 1e-5)
        # A gradient that is zero in theory, such as a key bias's, is all rounding.
        floor = 1e-3 * max(
            float(parameter.grad.abs().max()) for parameter in self.theirs.values() if parameter.grad is not None
        )
        yield self._compare("gradients", "grad", 1e-3, floor)

    def training(self, batches: Iterator[Batch]) -> Iterator[Check]:
        """Our optimizer beside torch's."""
        specs = self.model.store.specs
        flats = {
            name: FlatPartition(p.data.view(-1), [ParamFragment(specs[name], 0, slice(0, p.numel()), True)], Axis())
            for name, p in self.ours.items()
        }
        ours = Optimizer(_ADAMW, ((specs[name], flat.master) for name, flat in flats.items()), specs, {})
        ours.adopt(flats.values())
        groups = [
            {
                "params": [self.aliases[e.theirs] for e in self.entries if specs[e.ours[0]].decays == decays],
                "weight_decay": _ADAMW.weight_decay * decays,
            }
            for decays in (False, True)
        ]
        theirs = torch.optim.AdamW(groups, _ADAMW.lr, eps=_ADAMW.eps, fused=True)
        differences = []
        for step, batch in enumerate(batches, start=1):
            differences.append(relative(*self._backward(batch), floor=1))
            for name, flat in flats.items():
                flat.master.grad = _gradient(self.ours[name]).view(-1)
            if step == 1:
                self._lend_gradients()
            ours.prepare(_ADAMW.lr, step, torch.device("cpu"))
            ours.step()
            theirs.step()
            if step == 1:
                yield self._compare("one optimizer step", "data", 1e-6, floor=1)
        worst = max(differences)
        yield Check(f"losses of {len(differences)} steps", worst, 1e-3, f"step {differences.index(worst) + 1}")

    def _lend_gradients(self) -> None:
        """Adam's first step is nearly the gradient's sign, which rounding decides near zero. So both take ours."""
        for entry in self.entries:
            gradient = entry.to_theirs([_gradient(self.ours[name]) for name in entry.ours])
            self.aliases[entry.theirs].grad = gradient.clone()

    def _backward(self, batch: Batch, **options: Any) -> tuple[Tensor, Tensor]:
        self.model.zero_grad()
        self.peer.model.zero_grad()
        targets, pairs = (max(1, int((labels >= 0).sum())) for labels in (batch.labels, batch.pair_label))
        losses = (
            self.model(ForwardContext(batch, loss_counts={"target": targets, "pair": pairs}, **options)).total,
            self.peer.loss(batch),
        )
        for loss in losses:
            loss.backward()
        return losses

    def _compare(self, title: str, part: str, tolerance: float, floor: float) -> Check:
        read = _gradient if part == "grad" else Tensor.detach
        differences = {
            entry.ours[0]: relative(
                entry.to_theirs([read(self.ours[name]) for name in entry.ours]), read(self.aliases[entry.theirs]), floor
            )
            for entry in self.entries
        }
        worst = max(differences, key=differences.__getitem__)
        return Check(title, differences[worst], tolerance, worst)


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
