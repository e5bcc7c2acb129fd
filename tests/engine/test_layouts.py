"""The layout never changes the run: each one against one process, with dropout and clipping on."""

import functools
import hashlib
import json

import pytest

from tests.corpus import FAMILIES, TRANSFORMERS, tiny
from tests.marks import EXHAUSTIVE, exhaustive, slow
from tests.ranks import assert_same_run, history, launch

LAYOUTS = {
    "micro": (1, "batch.micro_size=1"),
    "dp2": (2, "batch.micro_size=3"),
    "zero2": (2, "parallel.zero=2", "batch.micro_size=2"),
    "zero3": (3, "parallel.zero=3", "batch.micro_size=1"),
    "recompute": (1, "parallel.recompute=true", "batch.micro_size=4"),
    "offload": (2, "parallel.offload=true", "batch.micro_size=3"),
    "zero3-offload-recompute": (
        2,
        "parallel.zero=3",
        "parallel.offload=true",
        "parallel.recompute=true",
        "batch.micro_size=3",
    ),
    "tp2": (2, "parallel.tensor=2"),
    "tp2-sequence": (2, "parallel.tensor=2", "parallel.sequence=true", "batch.micro_size=3"),
    "tp4-sequence-recompute": (4, "parallel.tensor=4", "parallel.sequence=true", "parallel.recompute=true"),
    "tp2-zero3": (4, "parallel.tensor=2", "parallel.zero=3"),
    "pp2": (2, "parallel.pipeline=2"),
    "pp3": (3, "parallel.pipeline=3", "parallel.recompute=true"),
    "pp2-offload": (2, "parallel.pipeline=2", "parallel.offload=true"),
    "3d": (8, "parallel.tensor=2", "parallel.pipeline=2", "parallel.sequence=true", "batch.micro_size=3"),
}
QUICK = {
    "xlnet": ("micro", "dp2", "zero3", "tp2-sequence", "pp3", "3d"),
    "t5": ("dp2", "zero2", "offload", "tp2", "pp2", "recompute"),
    "unilm": ("zero3", "tp2-sequence"),
    "bert": ("pp2",),
    "gpt": ("tp2",),
    "elmo": ("zero3", "micro"),
}
THREE_D = ("parallel.tensor=2", "parallel.pipeline=2", "batch.micro_size=3")


def matrix():
    for family in FAMILIES:
        for name in LAYOUTS:
            if family != "elmo" or not any(word in name for word in ("tp", "pp", "3d")):
                later = EXHAUSTIVE if family == "bert" else pytest.mark.slow  # UniLM has BERT's layers.
                yield pytest.param(family, name, marks=() if name in QUICK[family] else later)


@pytest.mark.parametrize(("family", "layout"), list(matrix()))
def test_a_layout_matches_one_process(family, layout, corpus, trained, tmp_path):
    ranks, *overrides = LAYOUTS[layout]
    launch(*tiny(family, corpus, tmp_path, *overrides), ranks=ranks).ok()
    assert_same_run(tmp_path, trained(family))
    assert all(line["grad_norm"] > 0.05 for line in history(tmp_path)), "the clip should act"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "optimizer"),
    [
        (family, optimizer) if row % 4 == column else exhaustive(family, optimizer)
        for row, family in enumerate(TRANSFORMERS)
        for column, optimizer in enumerate(["adamw", "adamw_scaled", "sgd", "adagrad"])
    ],
)
def test_each_optimizer_on_eight_ranks(family, optimizer, corpus, trained, tmp_path):
    settings = (
        f"optimizer.name={optimizer}",
        *["optimizer.lr=2"] * (optimizer == "sgd"),
        *["optimizer.lr=0.2"] * (optimizer == "adagrad"),
    )
    launch(*tiny(family, corpus, tmp_path, *settings, *THREE_D), ranks=8).ok()
    assert_same_run(tmp_path, trained(family, *settings))


@pytest.mark.parametrize(
    "split", ["[encoder.1]", "[encoder.output]", "[decoder.0]", "[decoder.1]", "[head]", "[encoder.0]"]
)
def test_t5_splits_anywhere(split, corpus, trained, tmp_path):
    settings = ("model.version=1.1", "objective.name=ul2") if "decoder" in split else ()
    launch(*tiny("t5", corpus, tmp_path, *settings, "parallel.pipeline=2", f"parallel.split={split}"), ranks=2).ok()
    assert_same_run(tmp_path, trained("t5", *settings))


@pytest.mark.slow
def test_a_deep_pipeline_without_dropout(corpus, trained, tmp_path):
    """Branches then share one gradient tensor, which no sum in place may change."""
    launch(*tiny("t5", corpus, tmp_path, "model.dropout=0", "parallel.pipeline=4"), ranks=4).ok()
    assert_same_run(tmp_path, trained("t5", "model.dropout=0"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("xlnet", "[blocks.0.feed_forward, blocks.2.feed_forward]"),
        ("t5", "[encoder.1.feed_forward, decoder.0.feed_forward]"),
        exhaustive("t5", "[encoder.output, head]"),
        exhaustive("bert", "[blocks.2.feed_forward, head]"),
    ],
)
def test_stages_may_start_inside_a_block_with_its_tokens_shared_out(family, split, corpus, trained, tmp_path):
    layout = ("parallel.tensor=2", "parallel.sequence=true", "parallel.recompute=true", "parallel.pipeline=3")
    launch(*tiny(family, corpus, tmp_path, *layout, f"parallel.split={split}"), ranks=6).ok()
    assert_same_run(tmp_path, trained(family))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("xlnet", "dp2"),
        ("t5", "pp2"),
        *(pytest.param(family, "3d", marks=pytest.mark.slow) for family in ("xlnet", "t5")),
        *(exhaustive(family, "3d") for family in ("unilm", "bert", "gpt")),
        *(
            pytest.param("t5", layout, marks=pytest.mark.slow)
            for layout in ("zero2", "zero3", "offload", "pp2-offload")
        ),
        pytest.param("elmo", "dp2", marks=pytest.mark.slow),
    ],
)
def test_bf16_stays_close(family, layout, corpus, trained, tmp_path):
    ranks, *overrides = LAYOUTS[layout]
    launch(*tiny(family, corpus, tmp_path, *overrides, "train.precision=bf16"), ranks=ranks).ok()
    assert_same_run(tmp_path, trained(family), tolerance=2e-2)


def record_weights_at_the_end(folder, rank):
    from maskwork.engine.engine import Engine

    close = Engine.close

    def recording(engine):
        store = engine.model.params
        digests = {
            f"{name} {engine.mesh.along(*store.specs[name].sharding).index}": hashlib.sha256(
                store.by_name[name].detach().float().cpu().numpy().tobytes()
            ).hexdigest()
            for name in store.used_by(engine.model)
        }
        (folder / f"{rank}.json").write_text(json.dumps(digests))
        close(engine)

    Engine.close = recording


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("t5", "fp32"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("t5", "bf16"), ("xlnet", "fp32"))),
        *(exhaustive(*case) for case in (("unilm", "bf16"), ("gpt", "fp32"), ("bert", "fp32"))),
    ],
)
@pytest.mark.parametrize("sequence", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_copies_stay_bit_equal(family, precision, sequence, corpus, tmp_path):
    settings = (*THREE_D, f"parallel.sequence={sequence}", f"train.precision={precision}", "train.steps=8")
    launch(
        *tiny(family, corpus, tmp_path / "run", *settings),
        ranks=8,
        before=functools.partial(record_weights_at_the_end, tmp_path),
    ).ok()
    copies = {}
    for rank in range(8):
        for name, digest in json.loads((tmp_path / f"{rank}.json").read_text()).items():
            copies.setdefault(name, []).append(digest)
    assert len(copies["embedding.tokens 0"]) == 4, "two stages of two replicas"
    assert [name for name, digests in copies.items() if len(set(digests)) > 1] == []


@pytest.mark.parametrize(("precision", "offload"), [("fp32", False), exhaustive("bf16", False), slow("fp32", True)])
def test_tied_copies_stay_bit_equal_when_the_order_of_a_sum_matters(precision, offload, corpus, trained, tmp_path):
    settings = ("parallel.pipeline=2", "batch.micro_size=2", f"train.precision={precision}")
    settings += (f"parallel.offload={offload}",)
    record = functools.partial(record_weights_at_the_end, tmp_path)
    launch(*tiny("gpt", corpus, tmp_path / "run", *settings), ranks=6, before=record).ok()
    assert len({json.loads((tmp_path / f"{rank}.json").read_text())["embedding.tokens 0"] for rank in range(6)}) == 1
    assert_same_run(tmp_path / "run", trained("gpt"), tolerance=1e-4 if precision == "fp32" else 2e-2)


@pytest.mark.parametrize(
    ("family", "ranks", "overrides", "cause", "advice"),
    [
        ("xlnet", 3, ["parallel.tensor=3"], "must divide both the 4 heads", "parallel.tensor="),
        ("t5", 2, ["parallel.pipeline=2", "parallel.zero=2"], "ZeRO-1 only", "parallel.zero=1 on 2 ranks"),
        ("gpt", 4, ["parallel.pipeline=4"], "more stages than the model's 3 layers", "parallel.pipeline="),
        ("bert", 3, ["parallel.tensor=2"], "needs a multiple of 2 ranks, not 3", "on 2 ranks"),
        ("t5", 2, ["batch.global_size=5"], "do not divide batch.global_size=5", "on 1 rank"),
        ("t5", 1, ["batch.micro_size=5"], "does not divide a rank's 12 rows", "batch.micro_size=4"),
        ("elmo", 2, ["parallel.tensor=2"], "data parallelism and ZeRO only", "parallel.tensor=1 on 2 ranks"),
    ],
)
def test_a_layout_that_cannot_work_names_one_that_can(family, ranks, overrides, cause, advice, corpus, tmp_path):
    ended = launch(*tiny(family, corpus, tmp_path / "run", *overrides), ranks=ranks)
    assert ended.status == 2
    assert ended.err.count(cause) == 1 and advice in ended.err.partition("nearest")[2]
    assert not (tmp_path / "run").exists()
