"""What a start must not spend its time on."""

import subprocess
import sys

import pytest
import torch

from maskwork.checkpoint.weights import InitialWeights, read_whole
from maskwork.model_parallel.param_spec import Box, ParamSpec
from tests.corpus import tiny

TRAIN_AND_LIST_MODULES = """
import sys
from maskwork.launcher.cli import main
try:
    main()
finally:
    print(*sys.modules)
"""


def test_a_run_does_not_import_torchs_compiler(corpus, tmp_path):
    """It needs a new process. `patches.no_early_compiler` is one of three things that this takes."""
    arguments = tiny("gpt", corpus, tmp_path, "train.steps=1", "train.valid_every=0", "train.precision=bf16")
    ended = subprocess.run([sys.executable, "-c", TRAIN_AND_LIST_MODULES, *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    modules = set(ended.stdout.split())
    assert "deepspeed" in modules and not modules & {"torch._dynamo", "sympy", "transformers", "megatron"}


@pytest.mark.parametrize("threads", [1, 3])
def test_initial_weights_are_the_same_on_any_number_of_threads_and_in_any_box(threads, monkeypatch):
    spec = ParamSpec("table", (1500, 700), {}, std=0.5, mean=0, decays=True)
    weights = InitialWeights({"table": spec}, seed=3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    whole, box = read_whole(weights, spec), Box(300, 500, 100, 50)
    assert torch.equal(weights.read("table", box), whole[box.slices()])
    # As release 0.1.0 drew them, one band after another.
    assert whole[[0, 374, 1499], [0, 1, 699]].tolist() == [
        -0.7125160694122314,
        -0.3659098446369171,
        -0.3215891718864441,
    ]
