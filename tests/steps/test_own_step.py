"""A user's step with a second loss term: against transformers, and on every layout against one process."""

import pytest
import torch

from maskwork.batch import Example, Tokens
from maskwork.checkpoint.exporting import export_model
from maskwork.checkpoint.format import Checkpoint
from maskwork.collation import StackedRows, collate, count_rows
from maskwork.model_parallel.param_spec import Box
from maskwork.steps import LocalEngine
from maskwork.steps.reporting import SummedLosses, sum_losses
from tests.corpus import tiny
from tests.models.support import loaded, random_model
from tests.objectives.support import choices, example_of
from tests.ranks import assert_same_run, history, launch
from tests.steps.penalised import Penalised

STEP = ("step.name=tests.steps.penalised:Penalised", "step.weight=0.3")


def run_locally(model, layer, examples, micro_size):
    """Leaves the gradients in the model."""
    step = Penalised(model, Penalised.Settings(layer=layer, weight=0.3))
    engine, components = LocalEngine(model, torch.device("cpu"), torch.float32), [0] * len(examples)
    counts = count_rows(StackedRows.of(examples), components, 1)
    batches = [collate(examples[row : row + micro_size], row) for row in range(0, len(examples), micro_size)]
    contexts = step.micro_batches(engine, batches, counts, number=1)
    outputs = step.run(engine, contexts, learn=True)
    return SummedLosses(step.terms, counts, sum_losses(step.terms, contexts, outputs))


def uneven_examples(family):
    return [example_of(choices(family, length)[0].objective, length)[1] for length in (19, 12, 25, 16)]


def test_the_loss_and_gradients_are_those_of_transformers_with_the_penalty_written_out(corpus, tmp_path):
    from transformers import GPT2LMHeadModel

    saved = random_model("gpt", corpus)
    export_model(saved, tmp_path)
    theirs, ours = GPT2LMHeadModel.from_pretrained(tmp_path), loaded(saved)
    texts = [torch.randint(601, (length,), generator=torch.Generator().manual_seed(length)) for length in (9, 20, 14)]
    examples = []
    entropy = penalty = 0
    for text in texts:
        places = torch.arange(len(text) - 1).numpy()
        examples.append(Example(Tokens(text[:-1].numpy(), rank=places), places, text[1:].numpy()))
        output = theirs(text[None, :-1], output_hidden_states=True)
        entropy += torch.nn.functional.cross_entropy(output.logits[0], text[1:], reduction="sum") / 40
        penalty += output.hidden_states[2].square().sum() / 40
    (entropy + 0.3 * penalty).backward()

    losses = run_locally(ours, "blocks.1", examples, micro_size=2)
    assert losses.by_term == pytest.approx({"target": entropy.item(), "penalty": penalty.item()}, rel=1e-5)
    assert losses.loss == pytest.approx((entropy + 0.3 * penalty).item(), rel=1e-5)
    table = ours.params.by_name["embedding.tokens"]
    torch.testing.assert_close(table.grad, theirs.transformer.wte.weight.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", "xlnet", "t5"])
def test_no_layers_term_sees_the_padding_of_a_micro_batch(family):
    """Last blocks compute only the targets, XLNet has a query stream, and T5 two stacks."""
    model, examples = loaded(random_model(family, layers=2, vocab_size=4000)), uneven_examples(family)
    for layer in {layer.name for layer in model.layers} - {"head", "encoder.output"}:
        alone, together = (run_locally(model, layer, examples, size).by_term for size in (1, 4))
        assert alone == pytest.approx(together, rel=1e-5) and alone["penalty"] > 0, layer


@pytest.mark.parametrize(
    ("family", "layer", "ranks", "layout"),
    [
        ("gpt", "blocks.0", 4, "parallel.tensor=2 parallel.sequence=true parallel.pipeline=2 parallel.recompute=true"),
        pytest.param("bert", "blocks.1", 4, "parallel.tensor=2 parallel.zero=3", marks=pytest.mark.slow),
        pytest.param(
            "bert", "blocks.1", 4, "parallel.pipeline=2 parallel.split=[blocks.1.feed_forward]", marks=pytest.mark.slow
        ),
        pytest.param("t5", "encoder.0", 3, "parallel.pipeline=3", marks=pytest.mark.slow),
    ],
)
def test_every_layout_trains_it_as_one_process_does(family, layer, ranks, layout, trained, corpus, tmp_path):
    settings = (*STEP, f"step.layer={layer}")
    launch(*tiny(family, corpus, tmp_path, *settings, "batch.micro_size=2", *layout.split()), ranks=ranks).ok()
    reference = trained(family, *settings)
    assert_same_run(tmp_path, reference)
    for line, expected in zip(history(tmp_path), history(reference), strict=True):
        terms = line["loss_terms"]
        assert terms == pytest.approx(expected["loss_terms"], rel=1e-4) and terms["penalty"] > 0
        assert line["loss"] == pytest.approx(terms["target"] + terms.get("pair", 0) + 0.3 * terms["penalty"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("step.wieght=1", "Did you mean 'step.weight'?"),
        ("step.layer=blocks.9", "Choose one of: embedding, blocks.0, blocks.1, blocks.2."),
        ("step.name=plane", "Did you mean 'plain'?"),
        ("step.name=pathlib:Path", "is no subclass of maskwork.steps.Step"),
    ],
)
def test_a_mistake_in_the_steps_settings_is_named(setting, message, corpus, tmp_path):
    ended = launch(*tiny("gpt", corpus, tmp_path, *STEP, setting))
    assert ended.status == 2 and message in ended.err, ended.err


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.pipeline=2",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("parallel.zero=3", "parallel.tensor=2")),
    ],
)
def test_a_frozen_network_is_imitated_alike_and_survives_a_change_of_layout(layout, trained, corpus, tmp_path):
    step = "step.name=tests.steps.imitating:Imitating"
    launch(*tiny("gpt", corpus, tmp_path, step, layout, "batch.micro_size=3", "train.stop_at=4"), ranks=2).ok()
    launch(*tiny("gpt", corpus, tmp_path, step)).ok()
    assert_same_run(tmp_path, trained("gpt", step))
    assert all(line["loss_terms"]["imitation"] > 0.1 for line in history(tmp_path))
    halfway, last = map(Checkpoint, sorted((tmp_path / "checkpoints").iterdir()))
    for name, frozen in (("weights/twin.embedding.tokens", True), ("weights/embedding.tokens", False)):
        assert torch.equal(halfway.read(name, Box(0, 601, 0, 32)), last.read(name, Box(0, 601, 0, 32))) == frozen
