"""The GPU check passes only when it has measured everything, and its rehearsal runs every part."""

import json
import math
import subprocess
import sys
import threading
import time
from dataclasses import replace

import psutil
import pytest

from benchmarks.gpu_check.__main__ import PARTS, main
from benchmarks.gpu_check.checks import Check, CheckFailed, Results, run_checks
from benchmarks.gpu_check.history import compare, require_learning, require_sound, tokens_per_second
from benchmarks.gpu_check.parts import inference, layouts, speed
from benchmarks.gpu_check.parts.losses import short_run
from benchmarks.gpu_check.parts.presets import share_of_batch
from benchmarks.gpu_check.processes import CHECKOUT, Launcher
from benchmarks.gpu_check.runs import Runs, made_up_documents, require_backend, wait_for_all
from benchmarks.gpu_check.sizes import FULL
from benchmarks.peer import config_of
from maskwork.config import read_settings
from maskwork.config.phases import phases_of
from maskwork.planning.layout import layout_problem, network_configs
from maskwork.runs.status import Status
from tests.ranks import wait_for
from tests.recipes import settings_of

SOUND = [
    {"step": 1, "loss": 9.0, "grad_norm": 2.0, "valid_loss": 8.5, "valid_text_loss": 8.0},
    {"step": 2, "loss": 8.0, "grad_norm": 1.0, "valid_loss": 7.5, "valid_text_loss": 7.0},
]
FINE = Check("fine", lambda: {"cases": 1}, shares_gpu=False)


def with_second_step(**changes):
    return [SOUND[0], SOUND[1] | changes]


def written(checks, folder):
    run_checks(checks, Results(folder / "results.json", checks, {}), jobs=2)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture
def script(tmp_path, monkeypatch):
    """`script(source)` is a launcher that can start that source as the module `planted`."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def plant(source, timeout=60):
        (tmp_path / "planted.py").write_text(source)
        return Launcher(tmp_path, timeout, threads=1, simulated=False)

    return plant


@pytest.mark.parametrize(
    ("source", "timeout", "reason"),
    [
        ("import time; time.sleep(600)", 0.2, "ran out of time"),
        ("import os; os.kill(os.getpid(), 9)", 60, "ended with status -9"),
        ("raise RuntimeError('no kernel image')", 60, "no kernel image"),
        ("pass", 60, "without a result"),
        ("import sys; open(sys.argv[1], 'w').write('{}')", 60, "measured nothing"),
        ("import sys; open(sys.argv[1], 'w').write('{')", 60, "JSONDecodeError"),
    ],
    ids=["time-out", "crash", "exception", "no result", "empty result", "cut result"],
)
def test_not_measuring_fails_and_ends_no_other_check(source, timeout, reason, script, tmp_path):
    launcher = script(source, timeout)
    results = written([Check("planted", lambda: launcher.ask("planted", "planted"), shares_gpu=True), FINE], tmp_path)
    assert results["passed"] is False
    assert results["checks"]["planted"]["status"] == "failed"
    assert reason in results["checks"]["planted"]["reason"]
    assert results["checks"]["fine"]["status"] == "passed"


def test_no_rank_outlives_its_check(script):
    start_rank = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    with script(f"import subprocess; {start_rank}.wait()").start("planted", "planted") as process:
        (rank,) = wait_for(psutil.Process(process.child.pid).children)
    wait_for(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, timeout=20)


def test_each_result_is_written_as_it_arrives_and_an_unfinished_file_is_no_pass(tmp_path):
    last = Check("last", lambda: {"file": json.loads((tmp_path / "results.json").read_text())}, shares_gpu=False)
    results = written([FINE, last], tmp_path)
    meanwhile = results["checks"]["last"]["figures"]["file"]
    assert [entry["status"] for entry in meanwhile["checks"].values()] == ["passed", "not measured"]
    assert (meanwhile["passed"], results["passed"]) == (False, True)


def test_checks_run_in_their_order_and_only_those_that_share_the_gpu_run_together(tmp_path):
    both, ended = threading.Barrier(2, timeout=60), []

    def check(name, shares_gpu):
        def measure():
            if shares_gpu:
                both.wait()
            ended.append(name)
            return {"cases": 1}

        return Check(name, measure, shares_gpu)

    assert written(
        [check("a", True), check("b", True), check("timed", False), check("c", True), check("d", True)], tmp_path
    )["passed"]
    assert ended.index("timed") == 2


def test_a_process_that_runs_in_turn_gets_ready_and_then_waits(script, tmp_path):
    source = f"""
import pathlib, sys
sys.path.append({str(CHECKOUT)!r})
from benchmarks.gpu_check.child import wait_for_turn
wait_for_turn()
pathlib.Path(sys.argv[1]).write_text("7")
"""
    launcher = script(source)
    with launcher.start("planted", "planted", launcher.answer_file("planted"), in_turn=True) as process:
        process.wait_until_ready()
        with pytest.raises(CheckFailed, match="ran out of time"):
            replace(process, timeout=0.3, started=time.monotonic()).wait()
        with process.turn() as running:
            assert running.answer() == 7


def test_a_rank_that_fails_ends_the_wait_for_the_others(script):
    launcher = script("import sys, time; time.sleep(600) if sys.argv[1] == '0' else sys.exit('no route')")
    with (
        launcher.start("first", "planted", 0) as first,
        launcher.start("second", "planted", 1) as second,
        pytest.raises(CheckFailed, match="no route"),
    ):
        wait_for_all([first, second])


def test_speed_counts_the_time_between_steps_too():
    history = [{"time": at, "tokens": 100, "step_seconds": 1} for at in (0, 50, 52, 54, 90)]
    assert tokens_per_second(history, 3) == 50


def test_made_up_documents_have_the_lengths_of_web_pages():
    lengths = sorted(map(len, made_up_documents(1_000_000, 2500)))
    assert lengths[len(lengths) // 2] == pytest.approx(2500, rel=0.2) and lengths[0] < 500 < 10_000 < lengths[-1]


@pytest.mark.parametrize("figures", [{"pages_cosine": 0.99}, {"pages_cosine": math.nan}, {"same_texts": 0.5}])
def test_inference_that_differs_from_transformers_fails(figures):
    right = {"sentences_cosine": 1.0, "pages_speed_up": 0.1}
    assert inference.judge(right, "fp32") == right
    with pytest.raises(CheckFailed, match="differ from transformers"):
        inference.judge(right | figures, "fp32")


def test_a_fast_path_that_fell_back_fails(tmp_path):
    runs = Runs(Launcher(tmp_path, 60, threads=1, simulated=False), FULL, gpus=1)
    (tmp_path / "run").mkdir()
    (tmp_path / "run.log").write_text("Ops on triton 3.6.0: norm.")
    Status(state="finished", restarts=0).write(tmp_path / "run")
    runs.require_fast_paths("run", "triton")
    (tmp_path / "run/config.yaml").write_text("train: {graphs: 'on'}")
    with pytest.raises(CheckFailed, match="any step ran as a CUDA graph"):
        runs.require_fast_paths("run", "triton")
    (tmp_path / "run/config.yaml").unlink()
    Status(state="finished", restarts=0, fallback_reasons={"graphs": "it differs"}).write(tmp_path / "run")
    with pytest.raises(CheckFailed, match="graphs: it differs"):
        runs.require_fast_paths("run", "triton")


@pytest.mark.parametrize(
    ("history", "reason"),
    [
        (with_second_step(loss=None), "loss of step 2 is not finite"),
        (with_second_step(grad_norm=float("nan")), "grad_norm of step 2 is not finite"),
        (with_second_step(skipped=True), "skipped"),
        (SOUND[:1], "steps 1 to 2"),
        (with_second_step(valid_text_loss=8.0), "did not fall"),
        (with_second_step(loss=8.1), "loss is not within"),
        (with_second_step(grad_norm=2.0), "grad_norm is not within"),
    ],
)
def test_a_wrong_run_fails(history, reason):
    def judge(history):
        require_sound(history, steps=2)
        require_learning(history)
        return compare(history, SOUND)

    assert judge(with_second_step(loss=8.04))["loss_difference"] == pytest.approx(0.005)
    with pytest.raises(CheckFailed, match=reason):
        judge(history)


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        ("SELF-CHECK FAILED: attention of triton.\nOps on triton 3.6.0: norm.", "attention of triton"),
        ("Ops on reference: attention, norm.", "does not say"),
    ],
)
def test_a_fallback_to_the_reference_fails(log, reason, tmp_path):
    (tmp_path / "log").write_text(log)
    with pytest.raises(CheckFailed, match=reason):
        require_backend(tmp_path / "log", "triton")


def test_a_share_of_the_batch_is_an_eighth_where_eight_divides_it():
    runs = Runs(None, FULL, gpus=1)
    shares = {preset: share_of_batch(runs, preset) for preset in ("t5-base", "bert-base", "unilm-base")}
    assert shares == {"t5-base": 2048 / 8, "bert-base": 256 / 8, "unilm-base": 320 / 8}


def test_the_real_presets_accept_the_layouts_that_no_rehearsal_gives_them():
    cases = [(preset, 1, each) for preset in FULL.layout_presets for each in layouts.ONE_GPU.values()]
    cases += [(layouts.preset_for(FULL, x), x.ranks, x.settings + x.variant) for x in layouts.ON_RANKS.values()]
    for preset, ranks, layout in cases:
        short = ["data.train=unused", "out=unused", *short_run(Runs(None, FULL, gpus=2), preset)]
        settings = settings_of(read_settings(preset, [*short, *layout]))
        assert layout_problem(settings, ranks, network_configs(settings)) is None
    assert set(FULL.nccl_layouts) == set(layouts.ON_RANKS)


@pytest.mark.parametrize("timed", FULL.timed, ids=lambda timed: timed.preset)
def test_the_real_presets_accept_the_speed_tables_batches(timed):
    phases = phases_of(config_of(timed.preset, *speed.large_then_small(FULL, timed)))
    assert [phase.config.batch.global_size for phase in phases] == [timed.rows, timed.small_rows]


def test_without_a_gpu_it_fails(monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert main(["--out", str(tmp_path / "new")]) == 1


@pytest.mark.slow
def test_the_rehearsal_measures_every_part(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--out", tmp_path / "out"]
    ended = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert results["rehearsal"] is True
    assert {name.partition("/")[0] for name in results["checks"]} == set(PARTS)
    assert {entry["status"] for entry in results["checks"].values()} == {"passed"}
    assert results["checks"]["presets/gpt-tiny"]["figures"]["tokens_per_second"] > 0
    assert "| gpt-tiny | 2 x 8 |" in (tmp_path / "out" / "speed.md").read_text() in ended.stdout
