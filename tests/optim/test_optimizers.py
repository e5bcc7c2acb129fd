"""The whole engine against a bare loop with torch's own optimizers."""

from itertools import islice

import pytest
import torch
from transformers.optimization import Adafactor

from maskwork.checkpoint.weights import InitialWeights, fill_model
from maskwork.collation import collate
from maskwork.config import read_settings
from maskwork.data_pipeline.loader.build import SourceCatalog
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.models import ForwardContext, build_model
from maskwork.models.families.elmo_heads import sampling_chance
from maskwork.models.step_values import StepValues
from tests.checkpoint.support import weights_of
from tests.corpus import tiny
from tests.marks import exhaustive
from tests.ranks import history, launch
from tests.recipes import config_of

OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, eps=1e-4),
    "adamw_scaled": lambda groups: torch.optim.AdamW(groups, eps=1e-4),
    "adafactor": lambda groups: Adafactor(groups, lr=1, relative_step=False),
    "sgd": torch.optim.SGD,
    "adagrad": lambda groups: torch.optim.Adagrad(groups, initial_accumulator_value=0.0025),
}


FREEZING = (
    "train.only=embedding",
    "phases=[{after_step: 2, train: {only: [matrices, vectors]}}, {after_step: 4, train: {only: null}}]",
)
"""T5's one table is trained, rests, and is trained again. All else begins late."""

SCALED = (
    "optimizer.lr_scale.embedding=10",
    "optimizer.lr_scale.vectors=0.5",
    "phases=[{after_step: 3, optimizer: {lr_scale: {matrices: 3, vectors: 0}}}]",
)


def lr_scale(key, step):
    """What `SCALED` means for a tensor of T5."""
    of_table, of_vectors, of_matrices = (10, 0.5, 1) if step <= 3 else (1, 0, 3)
    return of_table if key == "embedding.tokens" else of_vectors if "norm" in key or "bias" in key else of_matrices


@pytest.mark.parametrize(
    ("name", "layer_decay", "changes"),
    [
        *((name, 1, ()) for name in OPTIMIZERS if name != "adafactor"),
        ("adamw", 0.5, ()),
        ("adamw", 1, FREEZING),
        ("adamw", 1, SCALED),
        exhaustive("adafactor", 0.5, SCALED),
        exhaustive("adagrad", 1, SCALED),
        *(pytest.param(name, 1, FREEZING, marks=pytest.mark.slow) for name in ("adamw_scaled", "adagrad", "adafactor")),
    ],
)
def test_a_run_is_that_of_a_bare_loop(name, layer_decay, changes, corpus, tmp_path):
    settings = (
        *changes,
        "model.activation=gelu",  # Rounding can flip a ReLU, and with it a part of the gradient.
        f"optimizer.name={name}",
        f"optimizer.weight_decay={0 if name == 'adagrad' else 0.1}",
        f"optimizer.layer_decay={layer_decay}",
    )
    launch(
        *tiny(
            "t5",
            corpus,
            tmp_path,
            *settings,
            *["optimizer.lr=0.5"] * (name in ("sgd", "adagrad")),
            "batch.micro_size=2",
        ),
        ranks=3,
    ).ok()
    config = config_of(read_settings(tmp_path / "config.yaml"))
    model = build_model(config.model)
    fill_model(model, InitialWeights(model.params.specs, 0), torch.device("cpu"))
    named = model.params.by_name
    optimizer = OPTIMIZERS[name](
        [
            {"params": [p], "weight_decay": config.optimizer.weight_decay * ("norm" not in key)}
            for key, p in named.items()
        ]
    )
    catalog = SourceCatalog(ModelTokenizer.load(tmp_path), {str(corpus): str(corpus)})
    batches = catalog.mixture(config).batches(range(12))
    for line, rows in zip(history(tmp_path), islice(batches, 6), strict=True):
        for (key, p), group in zip(named.items(), optimizer.param_groups, strict=True):
            lowest = next(
                index for index, layer in enumerate(model.layers) if any(p is own for own in layer.parameters())
            )
            scale = max(1e-3, p.detach().square().mean().sqrt().item()) if name == "adamw_scaled" else 1
            scale *= lr_scale(key, line["step"]) if changes == SCALED else 1
            group["lr"] = line["lr"] * scale * layer_decay ** (len(model.layers) - 1 - lowest)
        batch = collate(rows.examples, 0)
        loss = (
            model(ForwardContext(batch, training=True, dropout=0.1, values=StepValues(step=line["step"]))).total
            / (batch.labels >= 0).sum()
        )
        optimizer.zero_grad()
        loss.backward()
        for key, p in named.items():
            if changes == FREEZING and line["step"] <= 4 and (key == "embedding.tokens") != (line["step"] <= 2):
                p.grad = None
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        assert [loss.item(), norm.item()] == pytest.approx([line["loss"], line["grad_norm"]], rel=1e-5)
    torch.testing.assert_close(
        weights_of(tmp_path), {key: p.detach() for key, p in named.items()}, atol=1e-5, rtol=1e-4
    )


def test_elmos_sampler_has_the_published_chance():
    chances = sampling_chance(torch.arange(1000), 1000)
    assert [chances[0].item(), chances.sum().item()] == pytest.approx([0.100329, 1], abs=1e-5)


@pytest.mark.slow
def test_rates_by_kind_change_only_by_an_amendment(corpus, tmp_path):
    """With a factor of 0, Muon's matrices then stand still, while AdamW's tensors go on."""
    command = tiny(
        "gpt", corpus, tmp_path, "optimizer.name=muon", "optimizer.lr_scale={embedding: 10}", "train.steps=4"
    )
    launch(*command, "train.stop_at=2").ok()
    before, changed = weights_of(tmp_path), "optimizer.lr_scale.matrices=0"
    refused = launch(*command, changed)
    assert refused.status == 2 and "lr_scale" in refused.err and "--amend" in refused.err
    launch(*command, changed, "--amend").ok()
    still = {name for name, values in weights_of(tmp_path).items() if torch.equal(values, before[name])}
    assert still == {name for name in before if name.startswith("blocks") and before[name].dim() == 2}
    (phase,) = read_settings(tmp_path / "config.yaml")["phases"]
    assert phase["optimizer"]["lr_scale"].items() >= {"embedding": 10, "matrices": 0}.items()
