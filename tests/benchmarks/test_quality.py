"""The study scores distinct passages, and splits a gain in time into speed and recipe."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.common import made_up_text
from benchmarks.quality import recipes, texts
from benchmarks.quality.jobs import Race
from benchmarks.quality.report import headline
from benchmarks.quality.sizes import SIZES, Scale
from benchmarks.quality.study import Study
from maskwork.config import read_settings
from tests.recipes import config_of


@pytest.fixture
def data(tmp_path):
    """Ten books without a blank line."""
    (tmp_path / "novels").mkdir()
    for number in range(10):
        (tmp_path / f"novels/{number}.txt").write_text(made_up_text(30_000, number))
    return tmp_path


def run_of(seconds, losses):
    return {"seconds": seconds, "tokens": seconds, "losses": losses}


def test_the_gain_is_speed_times_recipe():
    trainer, same = [run_of([900], [3.9]), run_of([600], [4.1])], run_of([200], [4.1])
    seeds = [run_of([30, 70], [4.2, 3.6]), run_of([50, 90], [4.0, 3.8])]
    races = {"won": Race({}, trainer, same, seeds, {}), "lost": Race({}, trainer, same, [run_of([90], [4.01])], {})}
    won, lost = headline(races)
    keys = ("To the Trainer's loss", "From speed", "From the recipe", "In all")
    assert [won[key] for key in keys] == ["50.0 s", "3.00x", "4.00x", "12.00x"]
    assert [lost.get(key) for key in keys] == ["not reached", "3.00x", None, None]


def test_no_passage_is_scored_twice_or_trained_on(data):
    study = Study(data, data / "study", SIZES["cpu"])
    assert texts.prepare(study) == {"search": ["4"], "test": ["9"]}
    train, search, test = (
        [json.loads(line)["text"] for line in (study.folder / f"{name}.jsonl").read_text().splitlines()]
        for name in ("train", "search", "test")
    )
    assert len({*search, *test}) == 2 * study.sizes.passages
    assert len(train) == 8 and not any(passage in book for passage in search + test for book in train)


@pytest.mark.parametrize(("kind", "preset"), recipes.SPEEDRUNS.items())
def test_the_study_races_the_presets_as_they_are(kind, preset):
    assert recipes.speedrun(kind, Scale()) == read_settings(preset)


@pytest.mark.parametrize("size", SIZES)
def test_each_recipe_is_valid_and_differs_from_the_others(size):
    scale = SIZES[size].scale
    each = [recipes.other(name, scale) for name in recipes.OTHERS]
    for kind in recipes.SPEEDRUNS:
        each += [recipes.trainers(kind, scale, 0.002), recipes.speedrun(kind, scale)]
        each += recipes.changes(kind, scale, 0.002).values()
    configs = [config_of(read_settings(recipe, ["data.train=x", "out=y"])) for recipe in each]
    assert len({config.model_dump_json() for config in configs}) == len(each)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_trainers_recipe_learns_as_much_here(data):
    command = [sys.executable, "-m", "benchmarks.quality", data, data / "study", "--size=rehearsal", "--race-only"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=600)
    rows = [line.split(" | ") for line in (data / "study/tables.md").read_text().splitlines()]
    for kind in recipes.SPEEDRUNS:
        _, theirs, ours, *_ = next(row for row in rows if row[0] == f"| {kind}")
        assert float(ours.split()[0]) == pytest.approx(float(theirs.split()[0]), abs=0.15)
