"""The comparisons, in the order in which a faulty port shows itself."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
import transformers
from torch import Tensor

from maskwork.batch import Batch, Example
from maskwork.checkpoint.exporting import export_model
from maskwork.checkpoint.hf import adapter_for
from maskwork.checkpoint.hf.adapter import Entry
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import fill_model
from maskwork.collation import StackedRows, collate, count_rows
from maskwork.config import OptimizerConfig
from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.errors import UserError
from maskwork.model_parallel.mesh import Mesh
from maskwork.models import ForwardContext, Model, build_model
from maskwork.models.layers.block import Block
from maskwork.models.memory import RecurrentMemory
from maskwork.models.registry import get_model_spec
from maskwork.optim.flat_partition import FlatPartition, ParamFragment
from maskwork.optim.optimizer import Optimizer
from maskwork.optim.update_rule import Setup
from maskwork.parity.hf_reference import HFReference
from maskwork.parity.samples import TEXTS, sample_rows
from maskwork.rows import row_format
from maskwork.steps import LocalEngine, Step

# A smaller eps would blow the rounding in a zero gradient up to a whole step.
_ADAMW = OptimizerConfig(name="adamw", lr=1e-5, eps=1e-6)


@dataclass(frozen=True)
class Check:
    """The result of one comparison."""

    name: str
    difference: float
    """The largest one: a count, or a share of the largest value."""
    tolerance: float
    where: str = ""

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance


def relative(actual: Tensor, expected: Tensor, floor: float = 1e-12) -> float:
    """The largest difference, as a share of the largest expected value that is no mask, or of `floor` if more."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach(), expected.detach()
    scale = float(expected[expected > -1e29].abs().max())
    return float(((actual - expected).abs().max() / max(scale, floor)).nan_to_num(math.inf))


def align(saved: SavedModel, steps: int = 100) -> Iterator[Check]:
    """Every check of `maskwork align`. transformers loads its own models from their files, and ours from an export."""
    if saved.config.head not in adapter_for(saved.config).hf_classes.keys() & {"lm", "classify", "qa"}:
        raise UserError(
            f"align needs a transformer with a language, classifying or plain span head; {saved.name} is not one."
        )
    with tempfile.TemporaryDirectory() as scratch:
        folder = saved.folder
        if saved.run_config or not (folder / "config.json").is_file():
            folder = Path(scratch, "export")
            export_model(saved, folder)
        model = fill_model(build_model(saved.config), saved.weights, torch.device("cpu"))
        comparison = Comparison(model, HFReference(folder, saved.config))
        names = comparison.names()
        yield names
        yield _tokens(saved, folder)
        if names.passed:
            batches = sample_rows(saved)
            first = next(batches)
            yield comparison.forward(collate(first, 0))
            yield from comparison.loss_and_gradients(first)
            yield from comparison.training(islice(batches, steps))


def _tokens(saved: SavedModel, folder: Path) -> Check:
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    rows = [
        row_format(saved.config, saved.tokenizer.vocabulary).lay_out(ids)
        for ids in encode(saved.tokenizer.backend, TEXTS)
    ]
    differing = [
        text for text, row in zip(TEXTS, rows, strict=True) if row.tokens.ids.tolist() != hf_tokenizer.encode(text)
    ]
    return Check("tokenised data", len(differing), 0, repr(differing[0]) if differing else "")


class Comparison:
    """Our model beside the same one in transformers, with their parameters matched by the state-dict adapter."""

    def __init__(self, model: Model, reference: HFReference) -> None:
        self.model, self.reference = model, reference
        self.step, self.engine = Step(model), LocalEngine(model, torch.device("cpu"), torch.float32)
        self.params = model.params.by_name
        if "head.tokens" in self.params:
            reference.untie_output()
        # A tied parameter is here under each of its names.
        self.hf_params: dict[str, Tensor] = dict(reference.model.named_parameters(remove_duplicate=False))
        self.entries = [entry for entry in reference.adapter.entries(model.config) if entry.names[0] in self.params]

    def names(self) -> Check:
        """Each parameter on either side has a counterpart of the right shape."""
        matched = [entry for entry in self.entries if entry.hf_name in self.hf_params]
        covered = {id(self.hf_params[entry.hf_name]) for entry in matched}
        problems = list(self.reference.missing)
        problems += [name for name, param in self.reference.model.named_parameters() if id(param) not in covered]
        problems += [name for name in self.params if not any(name in entry.names for entry in matched)]
        shapes = {entry.hf_name: self._as_hf(entry, Tensor.detach).shape for entry in matched}
        problems += [hf_name for hf_name, shape in shapes.items() if shape != self.hf_params[hf_name].shape]
        return Check("names and shapes", len(problems), 0, ", ".join(problems[:5]))

    @torch.no_grad()
    def forward(self, batch: Batch) -> Check:
        """Each layer's output, and the logits. It names the first layer that departs."""
        config = self.model.config.changed(head="none")
        store = self.model.params
        backbone = Model(config, get_model_spec(config.family).layers(store, config), store)
        outputs = [
            (layer.name, layer.stack.read(states) if isinstance(layer, Block) else states.hidden)
            for layer, states in backbone.trace(ForwardContext(batch))
            if isinstance(layer, Block) or layer.name == "embedding"
        ]
        differences = {
            name: relative(output.view(expected.shape), expected)
            for (name, output), expected in zip(outputs, self.reference.layer_outputs(batch), strict=True)
        }
        labelled = batch.labels >= 0
        hf_logits, _ = self.reference.predict(batch)
        differences["head"] = relative(self.model.predict(ForwardContext(batch))[labelled], hf_logits[labelled])
        departing = [name for name, difference in differences.items() if difference > 1e-4]
        return Check("forward pass", max(differences.values()), 1e-4, f"first at {departing[0]}" if departing else "")

    def loss_and_gradients(self, rows: Sequence[Example], memory: RecurrentMemory | None = None) -> Iterator[Check]:
        yield Check("loss", relative(*self._backward(rows, memory)), 1e-5)
        # A gradient that is zero in theory, such as a key bias's, is all rounding.
        largest = max(float(_gradient(param).abs().max()) for param in self.hf_params.values())
        yield self._compare("gradients", _gradient, tolerance=1e-3, floor=1e-3 * largest)

    def training(self, batches: Iterator[Sequence[Example]]) -> Iterator[Check]:
        """Both models train on the same batches: ours with our AdamW, and the other with torch's."""
        specs = self.model.params.specs
        flats = {
            name: FlatPartition(p.data.view(-1), [ParamFragment(specs[name], 0, slice(0, p.numel()), True)], Mesh())
            for name, p in self.params.items()
        }
        optimizer = Optimizer(flats.values(), Setup(_ADAMW, specs, {}, torch.device("cpu")))
        decayed = [self.hf_params[entry.hf_name] for entry in self.entries if specs[entry.names[0]].decays]
        others = [self.hf_params[entry.hf_name] for entry in self.entries if not specs[entry.names[0]].decays]
        groups = [{"params": decayed, "weight_decay": _ADAMW.weight_decay}, {"params": others, "weight_decay": 0}]
        hf_optimizer = torch.optim.AdamW(groups, _ADAMW.lr, eps=_ADAMW.eps, fused=True)
        differences = []
        for step, rows in enumerate(batches, start=1):
            differences.append(relative(*self._backward(rows), floor=1))
            for name, flat in flats.items():
                flat.master.grad = _gradient(self.params[name]).view(-1)
            if step == 1:
                # Adam's first step is nearly the gradient's sign, which rounding decides near zero. So both take ours.
                for entry in self.entries:
                    self.hf_params[entry.hf_name].grad = self._as_hf(entry, _gradient).clone()
            for flat in flats.values():
                optimizer.step(flat, _ADAMW.lr, step)
            hf_optimizer.step()
            if step == 1:
                yield self._compare("one optimizer step", Tensor.detach, tolerance=1e-6, floor=1)
        worst = max(differences)
        yield Check(f"losses of {len(differences)} steps", worst, 1e-3, f"step {differences.index(worst) + 1}")

    def _backward(self, rows: Sequence[Example], memory: RecurrentMemory | None = None) -> tuple[Tensor, Tensor]:
        """Our loss and that of transformers. Each model is left with its gradients."""
        self.model.zero_grad()
        self.reference.model.zero_grad()
        batch, counts = collate(rows, 0), count_rows(StackedRows.of(rows), [0] * len(rows), 1)
        micro_batches = self.step.micro_batches(self.engine, [batch], counts, memory)
        (output,) = self.step.run(self.engine, micro_batches, learn=True)
        hf_loss = self.reference.loss(batch)
        torch.autograd.backward(hf_loss)
        assert output.total is not None
        return output.total, hf_loss

    def _as_hf(self, entry: Entry, read: Callable[[Tensor], Tensor]) -> Tensor:
        """Our values or gradients for one of transformers' parameters, in its shape."""
        return entry.to_hf([read(self.params[name]) for name in entry.names])

    def _compare(self, title: str, read: Callable[[Tensor], Tensor], tolerance: float, floor: float) -> Check:
        differences = {
            entry.names[0]: relative(self._as_hf(entry, read), read(self.hf_params[entry.hf_name]), floor)
            for entry in self.entries
        }
        worst = max(differences, key=differences.__getitem__)
        return Check(title, differences[worst], tolerance, worst)


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
