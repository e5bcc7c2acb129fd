"""Shards and checkpoints that an earlier release wrote still open whole, and keep their place in the data.

`stored/rows.json` has what commit a6bc3cc made of each stored run: its held-out text, its unread text, and the rows of
its remaining steps. Documents have been read whole since, so only those rows give that release's losses.
"""

import functools
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from maskwork.batch import Example, Tokens
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.training.lane_state import LaneState
from tests.corpus import FAMILIES
from tests.data_pipeline.support import offsets_in
from tests.ranks import assert_same_run, history, launch

STORED = Path(__file__).parent / "stored"
RECORDED = json.loads((STORED / "rows.json").read_text())
NOTICE = "An earlier release saved this run"


def work_in_a_copy(version, tmp_path, monkeypatch):
    """Its runs name their corpus by a relative path."""
    monkeypatch.chdir(shutil.copytree(STORED / version, tmp_path / "copy"))
    if not Path("corpus").exists():
        shutil.copytree(STORED / "1" / "corpus", "corpus")


def with_the_recorded_rows(run, rank):
    """Before a resume: read the rows that the release would have, with the lanes' memory as it was."""
    batches, from_checkpoint = Mixture.batches, LaneState.from_checkpoint

    def made(kind, fields):
        values = {name: np.array(value) if isinstance(value, list) else value for name, value in fields.items()}
        return kind(**{name: made(Tokens, each) if isinstance(each, dict) else each for name, each in values.items()})

    def recorded(self, rows, *position):
        for batch in batches(self, rows, *position):
            stored = RECORDED[run]["batches" if position else "valid_batches"].get(str(batch.number))
            examples = [made(Example, each) for each in stored["examples"]] if stored else batch.examples
            yield replace(batch, examples=examples, components=stored["components"] if stored else batch.components)

    def in_the_same_lanes(*arguments):
        state = from_checkpoint(*arguments)
        return replace(state, positions={key: replace(each, in_blocks=False) for key, each in state.positions.items()})

    Mixture.batches, LaneState.from_checkpoint = recorded, in_the_same_lanes
    Mixture.unread = lambda self, rows, cursors: [1]


def resumed_on_the_recorded_rows(version, run, *settings):
    before = functools.partial(with_the_recorded_rows, f"{version}/{run}")
    return launch("train", f"{run}/config.yaml", "train.stop_at=null", *settings, before=before).ok()


def test_format_1(tmp_path, monkeypatch, cli):
    work_in_a_copy("1", tmp_path, monkeypatch)
    assert json.loads(cli("data", "dump", "corpus").out)["text"].endswith(
        "Line 11 of a text that is stored in format one. "
    )
    assert cli("export", "run", "--out", "exported").status == 0
    assert "after step 2" in resumed_on_the_recorded_rows("1", "run").err
    assert [line["loss"] for line in history("run")] == pytest.approx([6.09648, 5.83479, 6.01593, 5.99877], abs=1e-4)


def test_format_2(tmp_path, monkeypatch):
    """Two ranks saved it in the second of three phases, with Muon. The losses are an unbroken run's on one process."""
    work_in_a_copy("2", tmp_path, monkeypatch)
    assert "after step 3" in resumed_on_the_recorded_rows("2", "run").err
    losses = [6.06487, 5.93342, 6.10067, 6.1169, 6.01746, 5.93751]
    assert [line["loss"] for line in history("run")] == pytest.approx(losses, abs=1e-4)


def test_format_3(tmp_path, monkeypatch, cli):
    """Its corpus is of format 2. Two ranks saved it, and the losses are an unbroken run's on one process."""
    work_in_a_copy("3", tmp_path, monkeypatch)
    assert cli("data", "verify", "corpus").status == 0 and len(cli("data", "dump", "corpus").out.splitlines()) == 40
    log = launch("train", "run/config.yaml", "train.stop_at=null").ok().err
    assert "after step 2" in log and NOTICE not in log
    assert [line["loss"] for line in history("run")] == pytest.approx([6.04966, 6.02505, 6.02842, 6.01821], abs=1e-4)
    assert history("run")[-1]["valid_loss"] == pytest.approx(6.02909, abs=1e-4)


def test_a_corpus_of_chats(tmp_path, monkeypatch, cli):
    """It is of format 3."""
    work_in_a_copy("chats", tmp_path, monkeypatch)
    first, *others = map(json.loads, cli("data", "dump", "corpus").out.splitlines())
    assert cli("data", "verify", "corpus").status == 0 and len(others) == 19
    text = "<|start|>user\nTwice 0?<|end|>\n<|start|>assistant\nIt is 0.<|end|>\n"
    assert first == {"text": text, "replies": ["It is 0.<|end|>"]}
    shown = cli("data", "preview", "gpt-tiny", "data.train=corpus", "data.seq_len=64", "batch.global_size=2", "--json")
    assert all(re.fullmatch(r"(It is \d+\.<\|end\|>)+", row["predicts"]) for row in json.loads(shown.out)["examples"])


def test_a_corpus_that_was_deduplicated_and_appended_to(tmp_path, monkeypatch, cli):
    """It is of format 4. Its signatures still find copies."""
    work_in_a_copy("appended", tmp_path, monkeypatch)
    corpus = Corpus("corpus")
    assert cli("data", "verify", "corpus").status == 0 and corpus.after(0).manifest.documents == 6
    origins = [origin for *_, origin in corpus.origins(0, corpus.manifest.tokens)]
    assert origins == [("first.jsonl", f"page-{n}") for n in range(6)] + [("second.txt", f"line {n}") for n in (1, 2)]
    texts = [json.loads(line)["text"] for line in cli("data", "dump", "corpus").out.splitlines()]
    Path("third.txt").write_text(f"{texts[0]}\n{texts[-1].upper()}\nSomething new.\n")
    flags = ("--documents", "line", "--append", "--deduplicate", "near", "--json")
    counts = json.loads(cli("data", "prepare", "third.txt", "--out", "corpus", *flags).out)
    assert counts["documents"] == 9 and counts["dropped"]["near copy"] == {"third.txt": 1}


def test_a_stored_run_and_its_export_are_scored_on_the_text_that_it_held_out(tmp_path, monkeypatch, cli):
    work_in_a_copy("0.1.0", tmp_path, monkeypatch)
    assert cli("export", "bert", "--out", "exported").status == 0
    every_token = ("--data", "corpus", "objective={name: masked_diffusion}", "--draws", 1, "--json")
    of_run, of_export = (json.loads(cli("evaluate", "lm", each, *every_token).out) for each in ("bert", "exported"))
    assert of_run == of_export and of_run["targets"] == len(offsets_in(RECORDED["0.1.0/bert"]["held_out"]))


def print_the_place(rank):
    for_phase = LaneState.for_phase

    def printing(self, config, mixture, *others):
        state, (source,) = for_phase(self, config, mixture, *others), mixture.sources
        unread = [source.lanes.epoch(0).between(*bounds) for bounds in source.deal.left.bounds.tolist()]
        print(
            json.dumps({"unread": np.concatenate(unread).tolist(), "held_out": source.split.held_out.bounds.tolist()})
        )
        return state

    LaneState.for_phase = printing


@pytest.mark.parametrize("name", ["1/run", "2/run", *(f"0.1.0/{family}" for family in FAMILIES)])
def test_a_stored_run_keeps_its_held_out_text_and_reads_on_where_it_was(name, tmp_path, monkeypatch):
    version, run = name.split("/")
    work_in_a_copy(version, tmp_path, monkeypatch)
    ended = launch("train", f"{run}/config.yaml", "train.stop_at=null", before=print_the_place).ok()
    place, recorded = json.loads(ended.out.splitlines()[0]), RECORDED[name]
    assert sorted(offsets_in(place["unread"])) == offsets_in(recorded["unread"])
    assert place["held_out"] == recorded["held_out"] and ended.err.count(NOTICE) == 1


def test_a_stored_run_then_resumes_exactly_and_is_not_carried_over_again(tmp_path, monkeypatch):
    work_in_a_copy("0.1.0", tmp_path, monkeypatch)
    shutil.copytree("xlnet", "unbroken")
    launch("train", "xlnet/config.yaml", "out=unbroken", "train.stop_at=null").ok()
    launch("train", "xlnet/config.yaml", "train.stop_at=3").ok()
    assert NOTICE not in launch("train", "xlnet/config.yaml", "train.stop_at=null", ranks=2).ok().err
    assert_same_run("xlnet", "unbroken")


def test_a_newer_checkpoint_is_refused_and_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "1", tmp_path / "copy"))
    manifest = Path("run/checkpoints/step-00000002/manifest.json")
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    ended = launch("train", "run/config.yaml")
    assert ended.status == 2 and "has format 99" in ended.err and manifest.exists()
