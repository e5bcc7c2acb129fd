"""A run that stops and resumes, under any layout, is the unbroken run."""

import json
import shutil

import pytest
import torch

from maskwork.checkpoint.format import Checkpoint
from maskwork.model_parallel.param_spec import Box
from maskwork.runs.directory import CheckpointDir
from tests.corpus import FAMILIES, documents, tiny
from tests.ranks import assert_same_run, history, launch

THREE_D = (8, "parallel.tensor=2", "parallel.pipeline=2", "batch.micro_size=3")


def final_state(run):
    checkpoint, extents = CheckpointDir(run).newest(), {}
    for name in checkpoint.manifest.index:
        extents[name] = [box for _, box in checkpoint.locate(name, Box(0, 2**30, 0, 2**30))]
    return {
        name: checkpoint.read(
            name,
            Box(
                0,
                max(row + rows for row, rows, _, _ in boxes),
                0,
                max(column + columns for _, _, column, columns in boxes),
            ),
        )
        for name, boxes in extents.items()
    }


@pytest.mark.parametrize(
    "family",
    [family if family in ("xlnet", "t5") else pytest.param(family, marks=pytest.mark.slow) for family in FAMILIES],
)
def test_from_three_dimensions_to_one_process_to_zero3(family, corpus, trained, tmp_path):
    first = (3, "parallel.zero=2") if family == "elmo" else THREE_D
    for stop, (ranks, *layout) in ((2, first), (4, (1,)), (6, (2, "parallel.zero=3"))):
        launch(*tiny(family, corpus, tmp_path, *layout, f"train.stop_at={stop}"), ranks=ranks).ok()
        assert len(history(tmp_path)) == stop
    assert_same_run(tmp_path, trained(family))
    torch.testing.assert_close(final_state(tmp_path), final_state(trained(family)), atol=2e-4, rtol=1e-3)


def test_on_one_layout_a_resume_is_exact(corpus, trained, tmp_path):
    for stop in (1, 5, 6, 6):
        launch(*tiny("xlnet", corpus, tmp_path, f"train.stop_at={stop}")).ok()
    assert_same_run(tmp_path, trained("xlnet"), tolerance=0)
    torch.testing.assert_close(final_state(tmp_path), final_state(trained("xlnet")), atol=0, rtol=0)
    assert "memory/blocks.0" in final_state(tmp_path)


def test_a_mixture_with_supervised_and_raw_sources(corpus, text_file, tmp_path):
    (tmp_path / "pairs.csv").write_text("q,a\n" + "".join(f"say {n},{n * 7}\n" for n in range(50)))
    supervised = {"path": f"{tmp_path}/pairs.csv", "input": "q", "target": "a", "prefix": "task: "}
    raw = {"path": str(text_file), "objective": {"name": "prefix_lm"}}
    sources = f"data.train={json.dumps([str(corpus), raw, supervised])}"
    settings = (sources, "data.temperature=9")
    launch(*tiny("t5", corpus, tmp_path / "whole", *settings)).ok()
    launch(*tiny("t5", corpus, tmp_path / "broken", *settings, "train.stop_at=3", "parallel.pipeline=2"), ranks=2).ok()
    (prepared,) = (tmp_path / "broken").glob("data/*/manifest.json")
    made = prepared.stat().st_mtime_ns
    launch(*tiny("t5", corpus, tmp_path / "broken", *settings, "parallel.zero=3"), ranks=3).ok()
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    lines = history(tmp_path / "broken")
    assert {name for line in lines for name in line["objective_loss"]} == {"span_corruption", "prefix_lm", "supervised"}
    assert len({name for line in lines for name in line["source_loss"]}) == 3 and prepared.stat().st_mtime_ns == made


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed was 0, now 1"),
        ("model.dropout=0", "model.dropout was 0.1"),
        ("data.seq_len=20", "data.seq_len was 21"),
        ("objective.mean_span=2", "objective.mean_span"),
        ("optimizer.lr=1", "optimizer.lr"),
        ("batch.global_size=6", "--amend"),
        ("data.train={other}", "The data is not what"),
    ],
)
def test_settings_that_would_change_the_run_are_refused(override, message, corpus, trained, tmp_path):
    run = shutil.copytree(trained("t5"), tmp_path / "run")
    (tmp_path / "other.txt").write_text("".join(documents()[:9]))
    ended = launch(*tiny("t5", corpus, run, "train.steps=9", override.format(other=tmp_path / "other.txt")))
    assert ended.status == 2 and message in ended.err
    assert len(history(run)) == 6 and (run / "config.yaml").read_text() == (trained("t5") / "config.yaml").read_text()


def test_a_moved_corpus_and_a_new_batch_on_request(corpus, trained, tmp_path):
    run = shutil.copytree(trained("xlnet"), tmp_path / "run")
    moved = shutil.copytree(corpus, tmp_path / "moved")
    launch(*tiny("xlnet", moved, run, "train.steps=8", "batch.global_size=4", "--amend")).ok()
    assert [line["tokens"] for line in history(run)] == [12 * 21] * 6 + [4 * 21] * 2
    assert Checkpoint(CheckpointDir(run).path(8)).manifest.progress.updates == 8
    before, after = (final_state(folder) for folder in (trained("xlnet"), run))
    weights, squares = "weights/embedding.tokens", "exp_avg_sq/embedding.tokens"
    assert 0 < (after[weights] - before[weights]).norm() < 0.7 * before[weights].norm()
    # Two updates leave at least beta2 ** 2 of each second moment.
    assert (after[squares] >= 0.9979 * before[squares]).all() and not after[squares].equal(before[squares])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "Did you mean 'optimizer'"),
        ("train.stpes=1", "Did you mean 'train.steps'"),
        ("objective.num_predicts=1", "Did you mean 'objective.num_predict'"),
        ("data.train={folder}/missing", "missing does not exist"),
        ("data.train={folder}/empty.txt", "no text"),
        ("data.train={folder}/short.txt", "fewer than one batch"),
        ("model.vocab_size=500", "the tokenizer has 601"),
        ("out={folder}", "is not a run folder"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(override, message, corpus, tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("A few words only.")
    ended = launch(*tiny("xlnet", corpus, tmp_path / "run", override.format(folder=tmp_path)), ranks=2)
    assert ended.status == 2 and message in ended.err and "Traceback" not in ended.err
    assert not list(tmp_path.rglob("metrics.jsonl"))


def test_a_failed_start_does_not_block_the_folder(corpus, tmp_path):
    assert launch(*tiny("gpt", tmp_path / "missing", tmp_path / "run")).status == 2
    result = json.loads(launch(*tiny("gpt", corpus, tmp_path / "run", "train.steps=1", "--json")).ok().out)
    assert (result["step"], result["stopped_by"]) == (1, None)
