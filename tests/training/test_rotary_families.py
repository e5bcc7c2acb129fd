"""ModernBERT and Llama against one process, with dropout on. Each run changes its layout at every resume."""

import functools
import json

import pytest
import torch

from maskwork.config import read_settings
from maskwork.errors import UserError
from maskwork.planning.layout import check_layout
from tests.corpus import tiny
from tests.engine.test_layouts import record_weights_at_the_end
from tests.ranks import assert_same_run, launch
from tests.recipes import settings_of
from tests.simulated_cuda import SimulatedGpu
from tests.tasks.support import COLOURS, finetune, labelled, predictions, questions
from tests.training.test_resume import final_state
from tests.training.test_simulated_gpu import SHORT, TOLERANCE, scaled_down

# One key-value head is fewer than two ranks. Of Llama's three, each of two ranks reads one twice and shares another.
SHAPES = {
    "modernbert": ("model.dropout=0.1", "model.window=6", "model.kv_heads=1"),
    "llama": (
        *("model.dropout=0.1", "model.window=6", "model.global_layers=[1]", "model.qk_norm=true"),
        *("model.heads=6", "model.kv_heads=3", "model.head_size=8", "model.qkv_bias=true"),
    ),
}
TP2 = (2, "parallel.tensor=2", "batch.micro_size=6")
PP2 = (2, "parallel.pipeline=2", "batch.micro_size=6")
TP2_PP2 = (4, *TP2[1:], "parallel.sequence=true", "parallel.pipeline=2", "parallel.recompute=true")
TP2_ZERO3 = (4, "parallel.tensor=2", "parallel.sequence=true", "parallel.zero=3", "batch.micro_size=3")
TP2_DP2 = (4, "parallel.tensor=2", "batch.micro_size=3")
ZERO2 = (2, "parallel.zero=2", "parallel.offload=true", "batch.micro_size=3")


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("llama", [TP2]),
        pytest.param("llama", [TP2_PP2, TP2_ZERO3, TP2_DP2], marks=pytest.mark.slow),
        pytest.param("modernbert", [TP2_PP2, TP2_ZERO3, ZERO2], marks=pytest.mark.slow),
    ],
)
def test_a_run_across_layouts_matches_one_process(family, layouts, corpus, trained, tmp_path):
    for number, (ranks, *layout) in enumerate(layouts, start=1):
        stop = f"train.stop_at={6 * number // len(layouts)}"
        launch(*tiny(family, corpus, tmp_path, *SHAPES[family], *layout, stop), ranks=ranks).ok()
    reference = trained(family, *SHAPES[family])
    assert_same_run(tmp_path, reference)
    torch.testing.assert_close(final_state(tmp_path), final_state(reference), atol=2e-4, rtol=1e-3)


def scaled_down_and_recording(folder, rank):
    scaled_down(rank)
    record_weights_at_the_end(folder, rank)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [("llama", TP2), ("modernbert", PP2)])
def test_on_the_simulated_gpu_the_run_is_the_same_and_copies_stay_equal(family, layout, corpus, trained, tmp_path):
    ranks, *overrides = layout
    command = tiny(family, corpus, tmp_path / "run", *SHAPES[family], *SHORT, *overrides, "train.precision=bf16")
    launch(
        *command,
        ranks=ranks,
        before=functools.partial(scaled_down_and_recording, tmp_path),
        gpu=SimulatedGpu(bf16=False),
    ).ok()
    assert_same_run(tmp_path / "run", trained(family, *SHAPES[family], *SHORT), TOLERANCE["bf16"])
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    copies = first.keys() & second.keys()
    assert copies and all(first[name] == second[name] for name in copies)


def test_heads_that_two_ranks_do_not_divide_get_a_layout_that_does():
    settings = settings_of(read_settings("smollm2-135m", ["data.train=x", "out=y", "parallel.tensor=2"]))
    with pytest.raises(UserError, match=r"the 9 heads.*nearest layout that works: parallel.tensor=1 on 2 ranks"):
        check_layout(settings, 2)


@pytest.mark.slow
def test_modernbert_learns_to_classify_and_to_answer(trained, tmp_path):
    model = trained("modernbert", *SHAPES["modernbert"])
    files = (labelled(tmp_path / "train.csv", 200, pairs=True), labelled(tmp_path / "valid.csv", 30, pairs=True))
    result = finetune("classify", model, *files, tmp_path / "classify", "train.steps=40")
    assert result["first_scores"]["accuracy"] < 90 and result["best_scores"]["accuracy"] == 100
    files = (questions(tmp_path / "train.json", 100), questions(tmp_path / "valid.json", 20))
    result = finetune("qa", model, *files, tmp_path / "qa", "train.steps=60", "data.seq_len=48")
    assert result["first_scores"]["f1"] < 50 and result["best_scores"]["f1"] > 90


@pytest.mark.slow
def test_llama_learns_to_write_a_target_after_its_source(trained, tmp_path):
    examples, said = tmp_path / "examples.csv", tmp_path / "said.jsonl"
    examples.write_text("source,target\n" + "".join(f"it is {colour},a {colour} name\n" for colour in COLOURS * 4))
    settings = ("train.steps=60", "optimizer.lr=1e-2", "task.decoding.max_new_tokens=12", "--predictions", said)
    finetune("seq2seq", trained("llama", *SHAPES["llama"]), examples, examples, tmp_path / "run", *settings)
    assert predictions(said) == [f"a {colour} name" for colour in COLOURS * 4]
