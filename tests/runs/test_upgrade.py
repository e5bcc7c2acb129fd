"""What earlier releases stored is read as today's, and a user's own files are left alone."""

import copy
import json
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from maskwork.config import Settings, validate
from maskwork.model_parallel.param_spec import Box
from maskwork.runs.directory import open_checkpoint
from maskwork.runs.run import Run
from maskwork.runs.upgrade import digest_of_name, upgraded_file, upgraded_manifest

STORED = Path(__file__).parents[1] / "stored"
RUNS = sorted(file.parent for file in STORED.glob("*/*/config.yaml"))


def stored_manifest(run):
    return json.loads(max(run.glob("checkpoints/*/manifest.json")).read_text())


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_a_stored_run_has_the_same_settings_however_they_are_read(run):
    raw = yaml.safe_load((run / "config.yaml").read_text())
    untouched = copy.deepcopy(raw)
    ways = (upgraded_file(raw), Run(run).settings(), Run(run).checkpoint().manifest.config)
    first, *others = (validate(Settings, values) for values in ways)
    assert others == [first, first] and raw == untouched
    assert all("recut" not in values["batch"] and upgraded_file(values) == values for values in ways)
    assert ("cell_clip" in ways[0]["model"]) <= (first.model.family == "elmo")


def test_a_users_own_file_is_not_upgraded():
    values = {"batch": {"recut": True}, "model": {"family": "gpt", "buckets": 32}}
    assert upgraded_file(values) == values


def test_format_1_gives_each_box_that_its_files_hold():
    checkpoint = open_checkpoint(max((STORED / "1/run/checkpoints").iterdir()))
    files = stored_manifest(STORED / "1/run")["files"]
    boxes = [(file["name"], name, Box(*box)) for file in files for name, own in file["boxes"].items() for box in own]
    tensors = {file["name"]: load_file(checkpoint.folder / file["name"]) for file in files}
    assert boxes and checkpoint.manifest.positions_in_blocks and checkpoint.manifest.progress.held_out_by_position
    for file, name, box in boxes:
        if box.size:
            assert torch.equal(checkpoint.read(name, box), tensors[file][f"{name}@{box.row},{box.column}"])


def test_a_run_that_stored_no_hash_of_its_initial_model_knows_it_by_name():
    stored = stored_manifest(STORED / "0.1.0/gpt")
    assert "start" not in upgraded_manifest(stored)["digests"]
    stored["config"]["model"]["init_from"] = "gpt2"
    assert upgraded_manifest(stored)["digests"]["start"] == digest_of_name("gpt2")
    hashed = stored | {"digests": {"start": "0f", "preset": "bert-tiny-phased"}}
    assert upgraded_manifest(hashed)["digests"] == {"start": "0f", "preset": "bert-tiny"}
