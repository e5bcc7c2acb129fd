"""What the manual shows keeps working: commands, keys, Python names, metrics, exit statuses and stored runs.

Release 0.1.0 wrote tests/stored/0.1.0: a corpus, a run of each family stopped after two of its five steps, and
`release.json`, with its interface and with what it made of those runs. None of it is ever written again. Defaults may
change, as a run stores its own.
"""

import inspect
import json
import shutil
import time
from operator import attrgetter
from pathlib import Path
from typing import get_type_hints

import pytest

import maskwork
from tests import surface
from tests.ranks import Job, history, launch, wait_for
from tests.test_stored import resumed_on_the_recorded_rows

STORED = Path(__file__).parent / "stored" / "0.1.0"
RELEASE = json.loads((STORED / "release.json").read_text())
REMOVED_KEYS = ("batch.recut",)
"""CHANGELOG.md says what became of each."""
CALLS = {
    "train": (("config", "override", "override"), ("amend", "on_step")),
    "load": (("name",), ("family",)),
    "Pretrained.generate": (("self", "texts"), ("seed", "rows", "beams", "max_new_tokens")),
    "Pretrained.embed": (("self", "texts"), ("pool", "rows")),
    "Pretrained.logits": (("self", "texts"), ("rows",)),
    "Pretrained.export": (("self", "folder"), ()),
    "Example": (("inputs", "targets"), ("labels", "hidden", "decoder", "consumed")),
    "Tokens": (("ids",), ("rank", "document", "segment", "position")),
    "Vocabulary.need": (("self", "token", "purpose"), ()),
    "Window.cut": (("self", "start", "stop"), ()),
}
"""The arguments that the manual gives by position, and by name."""
MEMBERS = {
    "Summary": "out step stopped_by loss valid_loss first_valid_loss first_scores last_scores",
    "Pretrained": "family labels tokenizer",
    "Window": "tokens starts history backward row held_out quantile",
    "Vocabulary": "size special ordinary sentinels encode decode",
}


@pytest.fixture
def stored_runs(tmp_path, monkeypatch):
    """Work in a copy of the stored folder, whose runs name their corpus by a relative path."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def assert_still_accepted(parameter, released, name):
    assert set(parameter["choices"]) >= set(released["choices"]), name
    assert released["choices"] or not parameter["choices"], f"{name} takes fewer values"
    assert parameter["values"] == released["values"], name
    assert released["required"] or not parameter["required"], name


def assert_same_fields(record, released):
    for field, value in released.items():
        expected = pytest.approx(value, rel=1e-4) if isinstance(value, float | dict) else value
        assert record[field] == expected, f"{field} at step {released['step']}"


def test_commands_keep_their_arguments_and_flags():
    commands = surface.commands()
    for name, released in RELEASE["commands"].items():
        arguments, flags = commands[name]["arguments"], commands[name]["flags"]
        for index, argument in enumerate(released["arguments"]):
            assert_still_accepted(arguments[index], argument, f"{name}, argument {index}")
        for flag, option in released["flags"].items():
            assert_still_accepted(flags[flag], option, f"{name} {flag}")
        added = arguments[len(released["arguments"]) :] + [flags[flag] for flag in flags.keys() - released["flags"]]
        assert not any(parameter["required"] for parameter in added), name


def test_configuration_keys_keep_their_choices():
    meanings = surface.configuration_keys()
    for key, released in RELEASE["keys"].items():
        if key not in REMOVED_KEYS:
            assert key in meanings
            missing = [choice for choice in released["choices"] if f"`{choice}`" not in meanings[key]]
            assert not missing, f"The manual does not offer {missing} for {key}"


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_the_manual_shows_is_accepted(name):
    by_position, by_name = CALLS[name]
    bound = inspect.signature(attrgetter(name)(maskwork)).bind(*by_position, **{each: each for each in by_name})
    assert bound.args[: len(by_position)] == by_position


@pytest.mark.parametrize("name", MEMBERS)
def test_a_class_has_the_members_that_the_manual_shows(name):
    kind = getattr(maskwork, name)
    assert set(MEMBERS[name].split()) <= {*dir(kind), *get_type_hints(kind)}


@pytest.mark.parametrize("family", RELEASE["runs"])
def test_a_stored_run_exports_and_resumes_as_it_did(family, stored_runs, cli):
    released = RELEASE["runs"][family]
    assert cli("export", family, "--out", "exported").status == 0
    assert {path.name for path in Path("exported").iterdir()} >= set(released["exported_files"])
    assert surface.exported_tensors("exported") == released["exported_tensors"]

    ended = resumed_on_the_recorded_rows("0.1.0", family, "--json")
    assert "after step 2" in ended.err
    assert_same_fields(json.loads(ended.out), released["summary"])
    for line, expected in zip(history(family), released["history"], strict=True):
        assert line["step_seconds"] > 0
        assert_same_fields(line, expected)


def test_a_live_run_serves_the_released_metrics_and_exits_0_when_stopped(stored_runs):
    with Job("train", "gpt/config.yaml", "out=live", "train.steps=1000000", "train.stop_at=null") as job:
        wait_for(lambda: len(history("live")) > 1)
        served = surface.served_metrics("live")
        Path("live/STOP").touch()
        assert job.wait().status == 0
    assert json.loads(Path("live/status.json").read_text())["state"] == "stopped"
    for name, released in RELEASE["metrics"].items():
        assert served[name]["type"] == released["type"], name
        assert set(served[name]["labels"]) >= set(released["labels"]), name


def test_fine_tuning_a_stored_run_records_the_score_that_evaluate_gives(stored_runs, cli):
    rows = [{"text": f"{count} stones", "label": str(count % 3)} for count in range(11)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = ("--train", "rows.jsonl", "--valid", "rows.jsonl", "--out", "tuned")
    launch("finetune", "classify", "bert", *files, "batch.global_size=4", "train.steps=1", "monitoring.port=0").ok()
    evaluated = json.loads(cli("evaluate", "classify", "tuned", "--data", "rows.jsonl", "--json").out)
    predicted = [maskwork.load("tuned").logits([row["text"]])[0].argmax() for row in rows]
    right = sum(row["label"] == str(int(label)) for row, label in zip(rows, predicted, strict=True))
    assert (
        history("tuned")[-1]["scores"]["accuracy"] == evaluated["accuracy"] == pytest.approx(100 * right / 11, abs=0.01)
    )


def test_a_mistake_exits_2(cli):
    assert cli("train", "no-such-preset").status == 2


def never_returns(window, rng, vocabulary):
    """An objective that hangs its rank."""
    time.sleep(3600)


@pytest.mark.slow
def test_a_hang_exits_3(stored_runs):
    hang = (f"objective.name={__name__}:never_returns", "train.hang_timeout=2")
    assert launch("train", "gpt-tiny", "data.train=corpus", "out=hung", "monitoring.port=0", *hang).status == 3


def test_skipped_steps_are_recorded_and_too_many_exit_4(stored_runs):
    overflow = ("model.init_std=1e30", "train.max_skipped=2")
    assert launch("train", "gpt/config.yaml", "out=skipped", "train.stop_at=null", *overflow).status == 4
    first = history("skipped")[0]
    assert first["skipped"] is True and first["grad_norm"] is None
    assert json.loads(Path("skipped/status.json").read_text())["state"] == "failed"
