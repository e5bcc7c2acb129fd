"""Both networks against transformers, on every layout, and what is refused."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from maskwork import ops
from maskwork.ops.randomness import gumbel_noise
from tests.corpus import tiny
from tests.marks import exhaustive
from tests.ranks import assert_same_run, history, launch
from tests.simulated_cuda import SimulatedGpu
from tests.steps.second_step import SGD, assert_stepped, by_document, ok, second_batch

DETECTING = "objective.name=replaced_tokens"
DEBERTA = "objective.sharing=deberta"


def exported(cli, run, folder):
    """The discriminator and the generator, each in the class that its configuration names, with no tensor amiss."""
    for network in ("model", "generator"):
        ok(cli("export", run, "--out", folder / network, "--network", network))
        (name,) = json.loads((folder / network / "config.json").read_text())["architectures"]
        model, loading = getattr(transformers, name).from_pretrained(folder / network, output_loading_info=True)
        assert not any(loading.values())
        model.get_input_embeddings().padding_idx = None  # It may be sampled, and its row then learns as any other.
        yield model


@pytest.mark.parametrize(
    ("family", "overrides", "kind"),
    [
        ("electra", ["model.embedding_size=24"], "ElectraForPreTraining"),
        ("electra", [DEBERTA], "ElectraForPreTraining"),
        ("modernbert", [DETECTING, DEBERTA], "ModernBertForTokenClassification"),
        exhaustive("modernbert", [DETECTING], "ModernBertForTokenClassification"),
    ],
)
def test_the_losses_and_the_gradients_are_transformers(family, overrides, kind, corpus, cli, tmp_path):
    arguments, models = tiny(family, corpus, tmp_path / "run", *SGD, "objective.weight=3", *overrides), []
    for step in (1, 2):
        ok(cli(*arguments, f"train.stop_at={step}"))
        models += exported(cli, tmp_path / "run", tmp_path / str(step))
    discriminator, generator, *after = models
    assert type(discriminator).__name__ == kind

    entropies, detections, key = [], [], torch.tensor(ops.dropout_key(0, 2, "generator.samples"))
    for row, example in enumerate(second_batch(arguments)):
        targets, labels = (torch.as_tensor(each).long() for each in (example.targets, example.labels))
        logits = by_document(generator, example)[targets]
        noise = gumbel_noise(key, ops.dropout_ids(torch.tensor(row), targets), torch.arange(logits.shape[1]))
        original, filled = (torch.tensor(np.array(example.inputs.ids)).long() for _ in range(2))
        original[targets], filled[targets] = labels, (logits + noise).argmax(1)
        entropies.append(F.cross_entropy(logits, labels, reduction="none"))
        found = by_document(discriminator, example, filled).flatten()
        detections.append(F.binary_cross_entropy_with_logits(found, (filled != original).float(), reduction="none"))
    entropy, detection = torch.cat(entropies).mean(), torch.cat(detections).mean()
    (loss := entropy + 3 * detection).backward()

    line = history(tmp_path / "run")[-1]
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert line["loss_terms"] == pytest.approx({"target": entropy.item(), "detection": detection.item()}, rel=1e-4)
    # What is shared moves by both gradients. With DeBERTa's sharing, the generator's tables move by their own alone.
    embeddings = (each.base_model.embeddings.named_parameters() for each in (discriminator, generator))
    for (name, own), (_, shared) in zip(*embeddings, strict=True):
        if DEBERTA not in overrides:
            own.grad = shared.grad = own.grad + shared.grad
        elif name.startswith(("word_", "position_", "tok_")):
            own.grad += shared.grad
    assert_stepped(discriminator, after[0])
    assert_stepped(generator, after[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides", "first", "then"),
    [
        ("electra", [], (8, "parallel.tensor=2", "parallel.pipeline=2"), (2, "parallel.zero=3")),
        exhaustive("electra", [DEBERTA], (2, "parallel.zero=3"), (2, "parallel.zero=2", "parallel.recompute=true")),
        exhaustive("electra", [], (2, "parallel.tensor=2", "parallel.sequence=true"), (2, "parallel.context=2")),
        exhaustive("modernbert", [DETECTING, "model.experts=4"], (2, "parallel.expert=2"), (2, "parallel.zero=3")),
        exhaustive("modernbert", [DETECTING, DEBERTA], (8, "parallel.tensor=2", "parallel.pipeline=2"), (2,)),
    ],
)
def test_a_layout_and_a_resume_on_another_give_the_same_run(family, overrides, first, then, corpus, trained, tmp_path):
    overrides = (*overrides, "model.dropout=0.1", "batch.micro_size=3", "objective.generator_layers=2")
    for (ranks, *layout), stop in ((first, 3), (then, 6)):
        launch(*tiny(family, corpus, tmp_path, *overrides, *layout, f"train.stop_at={stop}"), ranks=ranks).ok()
    assert_same_run(tmp_path, trained(family, *overrides))


@pytest.mark.slow
def test_all_three_passes_are_cuda_graphs(corpus, trained, tmp_path):
    arguments = tiny("electra", corpus, tmp_path, "train.graphs=on", "batch.micro_size=3")
    ended = launch(*arguments, gpu=SimulatedGpu(bf16=False), ranks=2).ok()
    assert "CUDA graphs agree" in ended.err and "differs" not in ended.err
    assert_same_run(tmp_path, trained("electra"))


@pytest.mark.parametrize("sharing", [(), (DEBERTA,)])
def test_a_new_run_continues_both_networks(sharing, corpus, trained, cli, tmp_path):
    parent = trained("electra", *sharing)
    ok(cli(*tiny("electra", corpus, tmp_path, f"model.init_from={parent}", "train.steps=1")))
    assert history(tmp_path)[0]["first_valid_loss"] == pytest.approx(history(parent)[-1]["valid_loss"], rel=1e-5)


@pytest.mark.parametrize("sharing", [(), exhaustive((DEBERTA,))])
def test_a_masked_language_model_becomes_a_discriminator(sharing, corpus, trained, cli, tmp_path):
    start = (f"model.init_from={trained('bert')}", "train.steps=2", "optimizer.lr=1e-12", *sharing)
    for step in (1, 2):
        ok(cli(*tiny("electra", corpus, tmp_path / "run", *start, f"train.stop_at={step}")))
    ok(cli("export", trained("bert"), "--out", tmp_path / "bert"))
    table = load_file(tmp_path / "bert" / "model.safetensors")["bert.embeddings.word_embeddings.weight"]
    for model in exported(cli, tmp_path / "run", tmp_path):
        torch.testing.assert_close(model.electra.embeddings.word_embeddings.weight.data, table)


@pytest.mark.parametrize("family", ["electra", exhaustive("modernbert")])
def test_an_exported_discriminator_fine_tunes(family, trained, cli, tmp_path):
    ok(cli("export", trained(family, *[DETECTING, DEBERTA][family == "electra" :]), "--out", tmp_path / "start"))
    texts = {"the loop ends": "a", "a class is made": "b"}
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in texts.items()) * 8)
    files = ("--train", data, "--valid", data, "--out", tmp_path / "run")
    ok(
        cli(
            "finetune",
            "classify",
            tmp_path / "start",
            *files,
            "train.steps=30",
            "optimizer.lr=3e-3",
            "monitoring.port=0",
        )
    )
    ok(cli("export", tmp_path / "run", "--out", tmp_path / "end"))
    classify = transformers.pipeline("text-classification", str(tmp_path / "end"))
    assert [each["label"] for each in classify(list(texts))] == list(texts.values())
    ok(cli("align", tmp_path / "end", "--steps", 2))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("gpt", [DETECTING], "needs a discriminator's head"),
        ("electra", ["model.segments=0"], "needs a discriminator's head"),
        ("electra", ["objective.generator_width=12"], "a multiple of 8"),
        ("modernbert", [DETECTING, "objective.generator_width=16"], "as wide as its embedding"),
        ("electra", ["phases=[{after_step: 2, objective: {sharing: deberta}}]"], "hold for the whole run"),
        ("electra", ["phases=[{after_step: 2, objective: {name: masked_lm}}]"], "has a loss of its own"),
        ("electra", ["objective={name: mixture, parts: [{name: replaced_tokens}]}"], "has a loss of its own"),
    ],
)
def test_what_cannot_detect_is_refused(family, overrides, message, corpus, cli, tmp_path):
    ended = cli(*tiny(family, corpus, tmp_path, *overrides))
    assert ended.status == 2 and message in ended.err, ended.err
