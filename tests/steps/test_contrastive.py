"""The contrastive step: against sentence-transformers' losses, against plain torch, and on other layouts."""

import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import maskwork
from maskwork.config.methods.embedder import ContrastiveSettings
from maskwork.errors import UserError
from maskwork.steps import contrastive_loss as loss_module
from maskwork.steps.contrastive_loss import contrastive_loss
from tests.embedders import contrastive, pairs, source, written
from tests.marks import exhaustive, slow
from tests.ranks import assert_same_run, history, launch
from tests.recipes import recipe_of
from tests.simulated_cuda import TRAINING_SECTIONS, SimulatedGpu

ONE_PLAIN_STEP = (
    *("optimizer.name=sgd", "optimizer.schedule=constant", "optimizer.warmup=0", "optimizer.clip=0"),
    *("optimizer.weight_decay=0", "train.steps=1", "model.dropout=0", "batch.global_size=8", "monitoring.port=0"),
)


def test_the_loss_of_known_vectors():
    vectors = torch.tensor([[[1.0, 0], [4, 3], [1, 0]], [[0, 1], [3, 4], [-3, 4]]])
    hashes = torch.arange(6).view(2, 3)
    for texts, expected in ((2, 0.0182), (3, 2.3604)):
        losses, _ = contrastive_loss(vectors[:, :texts], hashes[:, :texts], ContrastiveSettings())
        assert losses.sum().item() / 2 == pytest.approx(expected, abs=1e-4)


@given(st.integers(0, 2**32), st.integers(1, 7), st.integers(2, 4), st.booleans(), st.sampled_from([1, 40, 1000]))
def test_losses_and_gradients_equal_a_loop_over_queries(seed, rows, texts, masks, at_once):
    """With repeated texts, missing negatives and empty rows."""
    generator = torch.Generator().manual_seed(seed)
    vectors = torch.randn(rows, texts, 6, generator=generator, dtype=torch.float64).requires_grad_()
    hashes = torch.randint(8, (rows, texts), generator=generator)
    hashes[:, 2:] -= 8 * torch.randint(2, (rows, texts - 2), generator=generator)
    hashes[1:][torch.rand(rows - 1, generator=generator) < 0.2] = -1

    def is_negative(row, other, slot):
        (query, document, *_), text = hashes[row], hashes[other, slot]
        is_false = text in (query, document) or (slot == 1 and hashes[other, 0] == query)
        return text >= 0 and (other, slot) != (row, 1) and not (masks and is_false)

    expected = torch.zeros(rows, dtype=torch.float64)
    for row in (row for row in range(rows) if hashes[row, 0] >= 0):
        others = [vectors[n, slot] for n in range(rows) for slot in range(1, texts) if is_negative(row, n, slot)]
        for size in (6, 3):
            cosines = F.cosine_similarity(vectors[row, :1, :size], torch.stack([vectors[row, 1], *others])[:, :size])
            expected[row] -= (7 * cosines).log_softmax(0)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss_module, "_LOGITS_AT_ONCE", at_once)
        settings = ContrastiveSettings(scale=7, sizes=(6, 3), mask_duplicates=masks)
        losses, gradients = contrastive_loss(vectors, hashes, settings)
    torch.testing.assert_close(losses.sum(1), expected.detach())
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), vectors)[0])


@pytest.mark.parametrize(
    ("family", "objective", "micro_size"),
    [
        slow("bert", {"sizes": [32, 8], "query_prompt": "query: ", "document_prompt": "text: "}, 2),
        slow("llama", {"scale": 50}, 8),
        exhaustive("modernbert", {"pooling": "first"}, 4),
        exhaustive("gpt", {"pooling": "mean", "query_prompt": "Find this:", "pool_prompt": False}, 1),
        exhaustive("t5", {}, 2),
        exhaustive("xlnet", {}, 2),
    ],
)
def test_a_step_equals_that_of_sentence_transformers(family, objective, micro_size, trained, cli, tmp_path):
    """Plain SGD moves the weights by a multiple of their gradient. The exports before and after it show that."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    records = pairs(8, lambda number: 2)
    file, models = written(tmp_path / "pairs.jsonl", records), []
    # From small weights, all texts' first tokens have nearly one vector, and torch's own fp32 gradient is 0.1% off.
    start = trained(family, *["model.init_std=0.1"] * (objective.get("pooling") == "first"))
    for name, rate in (("before", "optimizer.lr=1e-30"), ("after", "optimizer.lr=1024")):
        ended = cli(
            *("finetune", "embed", start, "--train", file, "--valid", file, "--out", tmp_path / name),
            *(*ONE_PLAIN_STEP, rate, f"batch.micro_size={micro_size}", "task.max_length=24"),
            *(f"objective.{key}={value}" for key, value in objective.items()),
        )
        assert ended.status == 0, ended.err
        maskwork.load(tmp_path / name).export(tmp_path / f"{name}-export")
        models.append(SentenceTransformer(str(tmp_path / f"{name}-export"), device="cpu").eval())
    before, after = (model.double() for model in models)

    columns = list(zip(*((each["query"], each["document"], *each["hard"]) for each in records), strict=True))
    prompts = [before.prompts["query"], *[before.prompts["document"]] * 3]
    scale, moved = objective.get("scale", 20), dict(after.named_parameters())
    for loss in (
        losses.MultipleNegativesRankingLoss(before, scale),
        losses.CachedMultipleNegativesRankingLoss(before, scale, mini_batch_size=3),
    ):
        loss = losses.MatryoshkaLoss(before, loss, objective["sizes"]) if "sizes" in objective else loss
        before.zero_grad()
        features = [before.preprocess(list(texts), prompt) for texts, prompt in zip(columns, prompts, strict=True)]
        (expected := loss(features, None)).backward()
        assert history(tmp_path / "after")[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
        used = {name: weight for name, weight in before.named_parameters() if weight.grad is not None}
        largest = max(weight.grad.abs().max().item() for weight in used.values())
        for name, weight in used.items():
            assert ((weight - moved[name]) / 1024 - weight.grad).abs().max().item() < 1e-4 * largest, name

    texts = [*columns[0], " ".join(columns[1])]
    for prompt, encode in (("query", after.encode_query), ("document", after.encode_document), (None, after.encode)):
        for opened in ("after", "after-export"):
            ours = maskwork.load(tmp_path / opened).embed(texts, prompt=prompt)
            torch.testing.assert_close(ours, encode(texts, convert_to_tensor=True).float(), rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Two, with repeated pairs, and with none to three hard negatives."""
    folder, records = tmp_path_factory.mktemp("pairs"), pairs(300, lambda number: number % 4)
    first, second = written(folder / "first.jsonl", records[:200]), written(folder / "second.jsonl", records[270:] * 3)
    return [source(first), source(second, input="document", target="query", negatives=None, prefix="Before: ")]


@pytest.fixture(scope="module")
def run(sources, tmp_path_factory):
    """`run(family, *overrides)` is the command of a run with two phases, in a new folder, and that folder."""
    phase = {"after_step": 4, "batch": {"global_size": 8}, "objective": {"max_negatives": 1, "scale": 10}}

    def command(family, *overrides):
        out = tmp_path_factory.mktemp(family)
        settings = (
            "model.dropout=0.1",
            "objective.sizes=[32,16]",
            f"phases={json.dumps([phase])}",
            "data.temperature=9",
        )
        return contrastive(family, sources, out, *settings, *overrides), out

    return command


@pytest.fixture(scope="module")
def alone(run):
    """By family, the run of one process and one micro-batch, which caches no gradients."""
    made = {}

    def reference(family):
        if family not in made:
            command, made[family] = run(family)
            launch(*command).ok()
        return made[family]

    return reference


def test_replicas_and_micro_batches_share_their_negatives(run, alone, cli):
    command, out = run("bert", "batch.micro_size=2")
    launch(*command, ranks=2).ok()
    assert_same_run(out, alone("bert"))
    ours, unsorted = (
        json.loads(cli("data", "preview", each, "--step", 2, "--json").out)["highest_losses"]
        for each in (out, alone("bert"))
    )
    assert ours == [pytest.approx(each, rel=1e-3) for each in unsorted] and len(ours) == 8


TENSOR_AND_PIPELINE = ("parallel.tensor=2", "parallel.pipeline=2")


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        slow("bert", 8, TENSOR_AND_PIPELINE),
        exhaustive("t5", 4, (*TENSOR_AND_PIPELINE, "parallel.sequence=true", "parallel.recompute=true")),
        exhaustive("t5", 2, ("parallel.pipeline=2", "parallel.interleave=2", "batch.micro_size=2")),
        exhaustive("llama", 2, ("parallel.zero=3", "batch.micro_size=2")),
        exhaustive("t5", 2, ("parallel.zero=2", "batch.micro_size=2")),
        exhaustive("t5", 2, ("parallel.context=2", "batch.micro_size=4")),
        exhaustive("modernbert", 2, ("parallel.context=2", "batch.micro_size=4")),
    ],
)
def test_a_layout_and_a_resume_on_another_equal_one_process(family, ranks, layout, run, alone):
    command, out = run(family)
    launch(*command, *layout, "train.stop_at=3", ranks=ranks).ok()
    launch(*command, "batch.micro_size=4").ok()
    assert_same_run(out, alone(family))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_experts_keep_their_balance_term_and_count_their_load_once(run):
    outs = []
    for settings in ((), ("batch.micro_size=4",)):
        command, out = run("llama", "model.experts=4", "model.experts_per_token=2", *settings)
        launch(*command).ok()
        outs.append(out)
    assert_same_run(*outs)
    assert len(history(outs[0])[0]["loss_terms"]) > 1


@pytest.mark.parametrize("precision", [exhaustive("bf16"), exhaustive("fp16")])
def test_half_precision_gives_nearly_the_losses_of_fp32(precision, run, alone):
    command, out = run("bert", f"train.precision={precision}", "batch.micro_size=4", "train.stop_at=3")
    launch(*command, gpu=SimulatedGpu()).ok()
    expected = [line["loss"] for line in history(alone("bert"))[:3]]
    assert [line["loss"] for line in history(out)] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("ranks", "micro_size"), [slow(2, 2), exhaustive(1, 4)])
def test_both_passes_are_replayed_as_cuda_graphs(ranks, micro_size, sources, tmp_path):
    """Every text is cut, so that all micro-batches have one shape."""
    gpu = SimulatedGpu(bf16=False, sections=TRAINING_SECTIONS, reports=tmp_path / "reports")
    settings = ("model.layers=1", "model.dropout=0.1", "batch.global_size=4", "data.seq_len=6", "train.steps=5")
    settings = (*settings, "train.valid_every=5", f"batch.micro_size={micro_size}")
    only_pairs = [sources[0] | {"negatives": None}]
    launch(*contrastive("bert", only_pairs, tmp_path / "cpu", *settings)).ok()
    launch(*contrastive("bert", only_pairs, tmp_path / "gpu", *settings, "train.graphs=on"), ranks=ranks, gpu=gpu).ok()
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu")
    last = gpu.report()["sections"]["step"][-1]
    assert last["launches"]["graph"] >= ranks and len(last["products"]) <= 3 * (ranks - 1)  # Those of the loss.


def test_pairs_to_validate_on_are_named_as_those_to_train_on_are(tmp_path, cli):
    train, valid = (written(tmp_path / f"{name}.jsonl", pairs(40)[at : at + 20]) for name, at in (("a", 0), ("b", 20)))
    fields, losses = source(valid, negatives=None), []
    command = contrastive("bert", [source(train)], tmp_path / "run", "train.steps=1", "batch.global_size=4")
    refused = cli(*command, f"data.valid={valid}")
    assert refused.status == 2 and "Name the fields" in refused.err
    assert "has no checkpoint yet" in cli("evaluate", "retrieval", tmp_path / "run", "--data", valid).err
    for number, sets in enumerate((fields, [fields], {"b": fields})):
        assert cli(*command, f"data.valid={json.dumps(sets)}", f"out={tmp_path}/{number}").status == 0
        losses.append(history(tmp_path / str(number))[-1]["valid_loss"])
    assert len(set(losses)) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"family": "elmo"}}, "takes attention"),
        ({"model": {"family": "gpt"}, "objective": {"name": "contrastive", "pooling": "first"}}, "sees no other"),
        ({"objective": {"name": "contrastive", "sizes": [512]}}, "the model's width, 256"),
        ({"phases": [{"after_step": 2, "objective": {"query_prompt": "q"}}]}, "hold for its whole run"),
        ({"phases": [{"after_step": 2, "objective": {"name": "masked_lm"}}]}, "model.init_from"),
        ({"train": {"tokens": 10**6}}, "needs train.steps"),
    ],
)
def test_what_cannot_work_is_refused_before_any_data_is_read(changes, message):
    values = {"model": {"family": "bert"}, "data": {"train": "absent"}, "objective": {"name": "contrastive"}}
    with pytest.raises(UserError, match=message):
        recipe_of(values | changes)
