"""A start resolves its settings once, planning touches no file, and a key is safe without any declaration."""

import builtins
import io
import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from maskwork.config import FAMILIES, Key, Settings, dump_config
from maskwork.config.loading import NOT_A_SHAPE, load_command
from maskwork.config.run import decides_the_run, properties_of
from maskwork.models.registry import config_class
from maskwork.planning.amendment import stored_phases, with_places
from maskwork.planning.estimates.search import Cluster, search_layouts
from maskwork.planning.facts import Devices, Facts, InitialModel, StoredRun
from maskwork.planning.layout import check_layouts
from maskwork.planning.limits import check_memory, check_schedule, warn_of_unused_settings
from maskwork.planning.resolve import resolve, with_vocabulary
from maskwork.planning.resuming import log_kept, record_of
from maskwork.planning.run_plan import plan_run
from tests.corpus import tiny
from tests.ranks import launch

PHASES = "phases=[{after_step: 1, data.train: b}, {after_tokens: 5k, batch.global_size: 8}]"


def report_calls(rank):
    """Every module that has imported one of these by name gets a version that says when it is called."""
    from maskwork.config.phases import phases_of
    from maskwork.training import run

    def reporting(function):
        def call(*arguments, **options):
            print(f"called {function.__name__}", file=sys.stderr, flush=True)
            return function(*arguments, **options)

        return call

    for function in (run.resolve, phases_of, run.plan_run):
        for name, module in list(sys.modules.items()):
            if name.startswith("maskwork") and vars(module).get(function.__name__) is function:
                setattr(module, function.__name__, reporting(function))


def test_a_start_and_a_resume_resolve_and_plan_once(corpus, tmp_path):
    def calls(*settings):
        command = tiny("gpt", corpus, tmp_path, "phases=[{after_step: 1, optimizer.lr: 1e-4}]", *settings)
        lines = launch(*command, before=report_calls).ok().err.splitlines()
        return Counter(line.removeprefix("called ") for line in lines if line.startswith("called "))

    assert calls("train.stop_at=2") == {"resolve": 1, "phases_of": 1, "plan_run": 1}
    # The stored run's phases are spelled out too, as a fact.
    assert calls("train.stop_at=3", "optimizer.clip=1", "--amend") == {"resolve": 1, "phases_of": 2, "plan_run": 1}


def test_planning_touches_no_file(monkeypatch):
    def commanded(*overrides):
        return load_command("llama-tiny", ["data.train=a", "out=run", PHASES, *overrides])

    first, moved = commanded(), commanded("data.train=elsewhere/a", "optimizer.lr=1e-4")
    continuing = commanded("model.init_from=someone/model")
    gpus = Devices(ranks=2, type="cuda", gpu_memory=2**34, free_gpu_memory=2**33)

    def plan_everything():
        recipe = with_vocabulary(resolve(first, Facts(has_bf16=True)), 300, 300)
        phases = stored_phases(recipe.settings.model_dump(mode="json"), "llama", Path("run"))
        run = StoredRun(Path("run"), phases, 20, True, 20, {"a": "1", "b": "2"}, record_of(first, None, recipe))
        run = replace(run, missing=frozenset("a"))
        resumed = resolve(moved, Facts(stored=run))
        log_kept(moved, run, resumed)
        resumed = with_places(with_vocabulary(resumed, 300, 300), run, {"b": "2"})
        for check in (check_schedule, warn_of_unused_settings, lambda each: check_layouts(each, 2)):
            check(resumed)
        check_memory(resumed, gpus)
        initial = InitialModel(name="someone/model", config=recipe.first.model, longest_row=64)
        assert resolve(continuing, Facts(initial_model=initial)).first.model.vocab_size == 300
        assert search_layouts(recipe, Cluster([2], 2**34), set(), "")
        return dump_config(plan_run(resumed, gpus).config)

    def touched(path, *_, **__):
        raise AssertionError(f"Planning has touched {path}.")

    expected = plan_everything()  # This imports what is imported only when it is needed.
    assert "path: elsewhere/a" in expected and "after_step: 20" in expected
    with monkeypatch.context() as patch:
        for module, names in ((os, "stat lstat open scandir listdir readlink"), (io, "open"), (builtins, "open")):
            for name in names.split():
                patch.setattr(module, name, touched)
        with pytest.raises(AssertionError, match="has touched"):
            Path("a").exists()
        planned = plan_everything()
    assert planned == expected


@pytest.mark.parametrize("section", ["train", "optimizer", "data", "batch", "task", "a_new_section"])
def test_a_new_key_that_declares_nothing_holds_for_the_whole_run(section):
    assert decides_the_run(f"{section}.novelty") and Key.PHASE not in properties_of(f"{section}.novelty")


def test_what_a_phase_can_change_is_what_the_manual_lists():
    def phased(name):
        fields = Settings.model_fields[name].annotation.model_fields
        return {key for key in fields if Key.PHASE in properties_of(f"{name}.{key}")}

    assert phased("data") == {"train", "seq_len", "temperature", "size_cap"}
    assert phased("batch") == {"global_size", "micro_size"}
    assert phased("train") == {"spike_factor", "precision", "tf32", "fp8", "only"}
    assert Settings.model_fields["optimizer"].annotation.model_fields.keys() - phased("optimizer") == {
        "name",
        "initial_accumulator",
    }


def test_a_preset_keeps_every_key_that_its_family_leaves_to_the_run():
    assert set(NOT_A_SHAPE) == {"family"}.union(*(config_class(family).run_choices() for family in FAMILIES))
