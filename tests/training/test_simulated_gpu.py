"""The product on the simulated GPU, against one CPU process. Any fault that the device finds fails the launch."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from tests.corpus import FAMILIES, tiny
from tests.marks import slow
from tests.ranks import assert_same_run, history, launch
from tests.simulated_cuda import FAULTY, TRAINING_SECTIONS, SimulatedGpu
from tests.tasks.support import finetune, labelled, questions, result_of

GPU = SimulatedGpu(bf16=False)
# Each op costs a tenth of a millisecond here, so runs are short and most take two micro-batches a step.
SHORT = ("train.steps=3", "train.valid_every=2", "train.valid_batches=1")
LAYOUTS = {
    "one": (1, "batch.micro_size=6"),
    "zero1": (2, "batch.micro_size=3"),
    "zero2": (2, "parallel.zero=2", "batch.micro_size=3"),
    "zero3": (2, "parallel.zero=3", "batch.micro_size=3"),
    "offload": (2, "parallel.offload=true", "batch.micro_size=3"),
    "tp2": (2, "parallel.tensor=2", "batch.micro_size=12"),
    "pp2": (2, "parallel.pipeline=2", "batch.micro_size=4"),
    "pp3": (3, "parallel.pipeline=3", "parallel.recompute=true", "batch.micro_size=4"),
    "tp2-pp2": (4, "parallel.tensor=2", "parallel.pipeline=2", "parallel.sequence=true", "batch.micro_size=6"),
    "3d": (8, "parallel.tensor=2", "parallel.pipeline=2", "parallel.sequence=true", "batch.micro_size=3"),
}
TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 2e-2}


def scaled_down(rank, first_scale_power=8):
    """Buckets that a tiny model fills several times, as a real model does, and a loss scale that does not overflow."""
    from maskwork.engine import engine

    full_size = engine.deepspeed_config

    def scaled(*arguments):
        config = full_size(*arguments)
        config["fp16"]["initial_scale_power"] = first_scale_power
        zero = config["zero_optimization"]
        zero |= {key: 5000 for key in zero if key.endswith("bucket_size") or key == "sub_group_size"}
        return config

    engine.deepspeed_config = scaled


def train(family, layout, corpus, out, *settings, before=scaled_down, gpu=GPU):
    ranks, *overrides = LAYOUTS[layout]
    return launch(*tiny(family, corpus, out, *overrides, *settings), ranks=ranks, before=before, gpu=gpu)


def arrays_in(file):
    if file.suffix == ".safetensors":
        return load_file(file)
    with h5py.File(file) as opened:
        names = []
        opened.visit(names.append)
        datasets = [opened[name] for name in names if isinstance(opened[name], h5py.Dataset)]
        return {dataset.name: dataset[()] for dataset in datasets if dataset.dtype.kind == "f"}


def assert_same_arrays(file, reference):
    got, expected = arrays_in(file), arrays_in(reference)
    assert got.keys() == expected.keys() != set()
    for name, array in got.items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


def jobs():
    quick = {("t5", "zero2"), ("xlnet", "pp2")}
    layouts = ("zero1", "zero2", "zero3", "offload", "tp2", "pp2", "tp2-pp2")
    cases = [(family, "one") for family in FAMILIES] + [
        (family, name) for family in ("t5", "xlnet") for name in layouts
    ]
    return [case if case in quick else slow(*case) for case in cases]


@pytest.mark.parametrize(("family", "layout"), jobs())
def test_a_job_trains_validates_saves_resumes_and_exports(family, layout, corpus, trained, tmp_path):
    run, reference = tmp_path / "run", trained(family, *SHORT)
    train(family, layout, corpus, run, *SHORT, "train.stop_at=2").ok()
    assert "on cuda" in train(family, layout, corpus, run, *SHORT).ok().err
    assert_same_run(run, reference)
    assert [line["step"] for line in history(run) if "valid_loss" in line] == [2, 3]

    launch("export", run, "--out", tmp_path / "export", gpu=GPU).ok()
    launch("export", reference, "--out", tmp_path / "expected").ok()
    weights = "weights.hdf5" if family == "elmo" else "model.safetensors"
    assert_same_arrays(tmp_path / "export" / weights, tmp_path / "expected" / weights)


@pytest.mark.parametrize(
    ("family", "layout", "precision"),
    [
        ("xlnet", "zero1", "fp16"),
        slow("t5", "pp3", "fp32"),
        slow("xlnet", "3d", "fp16"),
        slow("t5", "3d", "fp16"),
        *(
            slow("gpt", layout, precision)
            for layout in ("zero1", "zero2", "zero3", "offload", "pp2")
            for precision in ("bf16", "fp16")
        ),
    ],
)
def test_the_run_is_the_same_in_any_precision(family, layout, precision, corpus, trained, tmp_path):
    train(family, layout, corpus, tmp_path, *SHORT, f"train.precision={precision}").ok()
    assert_same_run(tmp_path, trained(family, *SHORT), TOLERANCE[precision])


@pytest.mark.parametrize("layout", ["zero1", slow("zero3"), slow("pp2"), slow("tp2")])
def test_the_loss_scale_falls_until_steps_apply_and_survives_a_resume(layout, corpus, tmp_path):
    settings = (
        "train.precision=fp16",
        "train.steps=12",
        "train.valid_batches=1",
        "model.layers=2",
        "batch.micro_size=6",
    )
    too_large = functools.partial(scaled_down, first_scale_power=23)
    for stop in (2, 12):
        train("gpt", layout, corpus, tmp_path, *settings, f"train.stop_at={stop}", before=too_large).ok()
    lines, scale = history(tmp_path), 2**23
    for line in lines:
        scale /= 2 if line.get("skipped") else 1
        assert line["loss_scale"] == scale
    assert lines[2].get("skipped") and not lines[-1].get("skipped")
    assert lines[-1]["valid_loss"] < lines[2]["valid_loss"]


@pytest.mark.slow
def test_the_triton_kernels_train_there(corpus, trained, tmp_path):
    small = ("model.layers=1", "model.heads=2", "batch.global_size=2", "data.seq_len=12", *SHORT, "train.steps=2")
    gpu = SimulatedGpu(bf16=False, triton=True, sections=TRAINING_SECTIONS, reports=tmp_path / "reports")
    assert "warning" not in launch(*tiny("t5", corpus, tmp_path / "run", *small, "train.graphs=off"), gpu=gpu).ok().err
    assert_same_run(tmp_path / "run", trained("t5", *small))
    sections = gpu.report()["sections"]
    assert len(sections["step"]) == len(sections["optimizer"]) == 2
    for counts in (sections["forward"][1], sections["backward"][1]):
        assert any(name.startswith("triton ") for name in counts["launches"])
        assert counts["host_waits"] == {}


@pytest.mark.parametrize(
    ("first", "then", "precision"), [(SimulatedGpu(), None, "bf16"), (GPU, SimulatedGpu(), "fp32")]
)
def test_a_run_takes_the_precision_of_its_first_device_and_keeps_it(first, then, precision, corpus, tmp_path):
    command = tiny("gpt", corpus, tmp_path, "model.layers=1", "train.steps=2", "train.valid_every=0")
    for gpu, last_step in ((first, 1), (then, 2)):
        assert f"ZeRO-1, {precision}," in launch(*command, f"train.stop_at={last_step}", gpu=gpu).ok().err
        assert yaml.safe_load((tmp_path / "config.yaml").read_text())["train"]["precision"] == precision


def test_a_pipelines_messages_make_no_communicator_of_their_own(corpus, tmp_path):
    gpu = SimulatedGpu(reports=tmp_path / "reports")
    train("gpt", "pp2", corpus, tmp_path / "run", "train.steps=1", "train.valid_every=0", gpu=gpu).ok()
    for counts in (gpu.report(rank)["total"] for rank in range(2)):
        assert any(key.startswith("send") for key in counts["collectives"]) and not counts["unbatched_messages"]


def with_made_up_times(rank):
    """Alone, rank 0 would take flash for whole rows, and rank 1 our own kernels. cuDNN does not run here."""
    from maskwork.ops import backends
    from maskwork.ops.triton.attention import autotune, candidates

    def timer(work):
        work()
        return next(times)

    scaled_down(rank)
    backends.self_check_cases = lambda *arguments: ()  # Other tests pay for the interpreter's slowness.
    for name in ("triton_wide", "triton_deep", "varlen"):
        del candidates.CANDIDATES[name]
    times = iter([[9.0, 1.0], [2.0, 3.0]][rank])
    autotune.device_milliseconds = timer


@pytest.mark.slow
def test_ranks_choose_one_attention_and_train_with_it(corpus, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    small = ("model.layers=1", "model.heads=2", "model.dropout=0", "batch.global_size=2", "data.seq_len=12")
    small += ("train.steps=2", "train.valid_every=0")
    gpu = SimulatedGpu(name="A100", triton=True, sections=TRAINING_SECTIONS, reports=tmp_path / "reports")
    arguments = tiny("gpt", corpus, tmp_path / "run", *small, "train.precision=fp16")
    log = launch(*arguments, ranks=2, before=with_made_up_times, gpu=gpu).ok().err
    assert "Attention on whole rows: flash." in log and "flash 3, triton 9" in log and "cannot use cudnn" in log
    assert len(list((tmp_path / "cache").rglob("attention-*.json"))) == 1
    assert_same_run(tmp_path / "run", trained("gpt", *small), TOLERANCE["fp16"])
    for rank in range(2):
        launches = gpu.report(rank)["sections"]["forward"][1]["launches"]
        assert any("flash_attention" in name for name in launches) and "triton forward" not in launches


def without_waits_between_streams(rank):
    import torch

    scaled_down(rank)
    torch.cuda.Stream.wait_stream = torch.cuda.Stream.wait_event = lambda stream, other: None


@pytest.mark.slow
def test_a_race_in_the_overlapped_reduction_would_be_seen(corpus, tmp_path):
    settings = ("train.steps=1", "train.valid_every=0")
    ended = train("gpt", "zero2", corpus, tmp_path, *settings, before=without_waits_between_streams)
    assert ended.status == FAULTY and "a race between" in ended.err


@pytest.mark.parametrize(
    ("task", "family"), [("classify", "bert"), slow("classify", "elmo"), slow("qa", "xlnet"), slow("seq2seq", "t5")]
)
def test_fine_tuning_is_the_same(task, family, trained, tmp_path):
    # The same ops on both sides: with others, rounding decides a near tie in ELMo's head, and with it a gradient.
    settings = ("train.steps=2", "batch.global_size=4", "optimizer.eps=1e-4", "train.backend=reference")
    if task == "classify":
        examples = labelled(tmp_path / "examples.csv", 8)
    elif task == "qa":
        examples = questions(tmp_path / "examples.json", 4)
        settings += ("data.seq_len=64",)
    else:
        examples = tmp_path / "examples.txt"
        examples.write_text("the value\na name\nin the class\nof a name\n")
        settings += ("--train-target", examples, "--valid-target", examples, "task.decoding.max_new_tokens=3")
    model = trained(family, *SHORT)
    expected = finetune(task, model, examples, examples, tmp_path / "cpu", *settings)
    result = finetune(task, model, examples, examples, tmp_path / "gpu", *settings, gpu=GPU)
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu")
    assert result["last_scores"] == pytest.approx(expected["last_scores"], rel=1e-4)


def launches_of(gpu):
    return sum(gpu.report()["total"]["launches"].values())


@pytest.mark.parametrize(
    ("family", "search"),
    [
        ("t5", ("--beams", 2)),
        slow("gpt", ("--temperature", 1, "--top-k", 20, "--top-p", 0.9)),
        slow("unilm", ("--beams", 2, "--no-repeat-ngram", 2)),
        slow("xlnet", ()),
    ],
)
def test_generation_is_the_same(family, search, trained, tmp_path):
    gpu = SimulatedGpu(bf16=False, reports=tmp_path)
    command = ("generate", trained(family, *SHORT), "The for", "A class is", "--max-new-tokens", 4, *search)
    assert result_of(*command, gpu=gpu) == result_of(*command)
    assert launches_of(gpu) > 100


@pytest.mark.parametrize("family", ["elmo", slow("bert")])
def test_embeddings_are_the_same(family, trained, tmp_path):
    gpu = SimulatedGpu(bf16=False, reports=tmp_path)
    (tmp_path / "lines.txt").write_text("Short .\nA longer line , which pads the first .\n")
    command = ("embed", trained(family, *SHORT), "--input", tmp_path / "lines.txt", "--out")
    launch(*command, tmp_path / "cpu.hdf5").ok()
    launch(*command, tmp_path / "gpu.hdf5", gpu=gpu).ok()
    assert_same_arrays(tmp_path / "gpu.hdf5", tmp_path / "cpu.hdf5")
    assert launches_of(gpu) > 100


@pytest.mark.slow
def test_the_command_simulates_the_ranks_that_it_starts(corpus, trained, tmp_path):
    options = {"count": 2, "bf16": False, "reports": str(tmp_path / "reports")}
    arguments = tiny("gpt", corpus, tmp_path / "run", *SHORT, "--ranks", "2")
    subprocess.run(
        [sys.executable, "-m", "tests.simulated_cuda", *arguments],
        env=os.environ | {"SIMULATED_GPU": json.dumps(options)},
        cwd=Path(__file__).parents[2],
        check=True,
    )
    assert_same_run(tmp_path / "run", trained("gpt", *SHORT))
    for rank in range(2):
        assert SimulatedGpu(**options).report(rank)["total"]["collectives"]
