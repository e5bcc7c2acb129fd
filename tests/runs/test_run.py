"""A folder and a URL give the same answers about a run, and only `runs/` knows where a run's files lie."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest

import maskwork
from maskwork.checkpoint.format import rewrite_manifest
from maskwork.config import Settings, StorageConfig, load_config, validate
from maskwork.config.training import CheckpointConfig
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.runs import layout
from maskwork.runs.models import open_model
from maskwork.runs.run import Run
from maskwork.runs.writer import RunWriter
from tests.ranks import history

PACKAGE = Path(maskwork.__file__).parent


def strings_in_code(file):
    """The string literals of a module, without its docstrings."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant) and id(node) not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str)]


def test_one_module_names_the_files_of_a_run():
    names = {value for key, value in vars(layout).items() if key.isupper() and isinstance(value, str)}
    names -= {"data", "manifest.json", "tensorboard"}  # Also a section, a corpus's file and a package.
    assert names >= {"config.yaml", "status.json", "metrics.jsonl", "checkpoints", "STOP", "hangs", "claim.json"}
    as_path = re.compile(rf"(\S*/)?({'|'.join(map(re.escape, names))})(/\S*)?")
    files = (file for file in PACKAGE.rglob("*.py") if file != Path(layout.__file__))
    assert [(file.name, text) for file in files for text in strings_in_code(file) if as_path.fullmatch(text)] == []


@pytest.fixture(params=["folder", "url"])
def place(request, model_cache):
    """Makes a folder into what `Run` takes."""
    return lambda folder: folder if request.param == "folder" else folder.as_uri()


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained("gpt", "checkpoint.every=1", "checkpoint.keep=6"), tmp_path / "run")


def test_a_run_gives_what_its_files_hold(folder, place):
    run = Run(place(folder))
    assert run.exists() and run.steps() == [1, 2, 3, 4, 5, 6]
    assert validate(Settings, run.settings()) == load_config(folder / "config.yaml")
    assert list(run.history()) == history(folder)
    assert run.tokenizer().digest == run.checkpoint().manifest.digests["tokenizer"]
    assert [run.checkpoint(step).manifest.progress.step for step in (None, 2)] == [6, 2]
    with pytest.raises(UserError, match=r"no checkpoint of step 9\. It has those of: 1, 2, 3, 4, 5, 6"):
        run.checkpoint(9)


@pytest.mark.parametrize(
    ("best", "damaged", "chosen"),
    [({6: 3}, (), 3), ({6: 3}, (6,), 3), ({6: 0}, (), 6), ({}, (6,), 5), ({6: 6, 5: 2}, (6,), 2)],
)
def test_a_run_stands_for_its_best_checkpoint_or_else_its_newest(best, damaged, chosen, folder, place):
    for step, best_step in best.items():
        rewrite_manifest(
            folder / f"checkpoints/step-{step:08d}/manifest.json",
            lambda values, best_step=best_step: values | {"progress": values["progress"] | {"best_step": best_step}},
        )
    for step in damaged:
        (folder / f"checkpoints/step-{step:08d}/rank-00000.safetensors").write_bytes(b"rotten")
    assert open_model(place(folder)).checkpoint.manifest.progress.step == chosen


def test_a_project_with_files_of_the_same_names_is_no_run(folder, place, tmp_path):
    maskwork.load(folder).export(project := tmp_path / "project")
    (project / "config.yaml").write_text("seed: 1\nmodel: {family: gpt}\n")
    (project / "status.json").write_text('{"state": "running"}')
    (project / "metrics.jsonl").write_text("{}\n")
    (project / "checkpoints").mkdir()
    (project / "checkpoints/last.pt").touch()
    assert not Run(place(project)).exists() and not Run(place(tmp_path / "nothing")).exists()
    assert open_model(place(project)).checkpoint is None


@pytest.mark.parametrize("lost", ["status.json", "config.yaml", "checkpoints"])
def test_a_run_that_has_lost_a_part_is_still_one(lost, folder, place, tmp_path):
    shutil.move(folder / lost, tmp_path)
    assert Run(place(folder)).exists()


def writing(out):
    return RunWriter.open(out, CheckpointConfig(), StorageConfig(), Collective())


def test_a_command_that_is_refused_leaves_no_new_folder(tmp_path):
    (tmp_path / "mine").mkdir()
    for name in ("new", "mine"):
        with pytest.raises(UserError, match="a typo"), writing(tmp_path / name):
            raise UserError("a typo")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_status_says_which_fast_paths_fell_back_and_why(tmp_path, cli):
    with writing(tmp_path) as writer:
        writer.fell_back({"graphs": "it differs by 0.5"})
        writer.begin(load_config("gpt-tiny", ["data.train=a", f"out={tmp_path}"]), None, None, {})
        writer.fell_back({"fp8": "cannot reach https://reader:secret@example.org/x"})
        writer.mark("stopped", step=0, stopped_by="SIGTERM")
    status = json.loads(cli("status", tmp_path, "--json").out)
    assert status["fallbacks"] == ["graphs", "fp8"] and status["state"] == "stopped"
    assert "graphs (it differs by 0.5)" in cli("status", tmp_path).out
    assert "secret" not in (tmp_path / "status.json").read_text()
