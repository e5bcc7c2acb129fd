"""The working folder supplies no code that the user has not named, and is never meant by an empty path."""

import subprocess
import sys
from pathlib import Path

import pytest

import maskwork
from maskwork.config import read_settings
from maskwork.errors import UserError
from maskwork.io.users_code import import_users_code

TRAP = "open('ran', 'w').close()\n"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setenv("EMPTY", "")


def test_python_m_imports_no_library_from_it():
    for name in ("typer", "typing", "yaml", "difflib"):
        Path(f"{name}.py").write_text(TRAP)
    assert "gpt-tiny" in subprocess.check_output([sys.executable, "-m", "maskwork", "presets"], text=True)
    assert not Path("ran").exists()


def test_named_code_finds_its_neighbours_and_no_library_does():
    Path("named_one.py").write_text("import neighbour_one\ndef late():\n    import late_one\n    return late_one.X")
    Path("neighbour_one.py").touch()
    Path("late_one.py").write_text("X = 7")
    Path("optional_package.py").write_text(TRAP)
    assert import_users_code("named_one:late", "objective")() == 7
    with pytest.raises(ImportError):
        import optional_package  # noqa: F401
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "recipe",
    [
        "objective: {name: 'trap:code'}",
        "objective: {name: mixture, parts: [{name: 'trap:code'}]}",
        "model: {family: 'trap:code'}",
        "data.valid: {a: {path: a.txt, objective: {name: 'trap:code'}}}",
        "phases: [{after_step: 1, objective.name: 'trap:code'}]",
    ],
)
def test_a_recipe_that_is_only_looked_at_runs_no_code(recipe, corpus, cli):
    Path("trap.py").write_text(TRAP)
    Path("recipe.yaml").write_text(f"extends: bert-tiny\ndata.train: {corpus}\n{recipe}")
    cli("plan", "recipe.yaml", "--devices=1", "--memory=80GiB")
    ended = cli("data", "preview", "recipe.yaml")
    assert ended.status == 2 and "--import trap:code" in ended.err and not Path("ran").exists()


@pytest.mark.parametrize("naming", ["--import=shown_one:first", "objective.name=shown_one:first"])
def test_preview_runs_the_code_that_its_command_names(naming, corpus, cli):
    Path("shown_one.py").write_text(
        "import numpy as np\nfrom maskwork import Example, Tokens\n"
        "def first(window, rng, vocabulary):\n"
        "    return Example(Tokens(window.tokens), np.arange(1), window.tokens[9:10])"
    )
    Path("recipe.yaml").write_text(f"extends: bert-tiny\ndata.train: {corpus}\nobjective.name: 'shown_one:first'")
    assert "shown_one:first" in cli("data", "preview", "recipe.yaml", naming).out


@pytest.mark.parametrize("empty", ["", " ", "$EMPTY", "${EMPTY}/texts", "file://"])
def test_an_empty_argument_is_refused(empty, cli):
    for command in (
        "data prepare _ --out corpus",
        "data prepare a.txt --out _",
        "data prepare a.txt --out corpus --tokenizer _",
        "data dump _",
        "train _",
        "status _",
        "report _ --out page.html",
        "export _ --out folder",
        "generate model --input _",
        "evaluate lm model --data _",
        "evaluate seq2seq model --data a --target _",
        "finetune qa model --train _ --valid b --out run",
    ):
        ended = cli(*(empty if word == "_" else word for word in command.split()))
        assert ended.status == 2 and "The path is empty" in ended.err, command
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "key",
    "out data.train data.valid data.pairs data.tokenizer data.storage.cache model.init_from model.word_vectors "
    "train.branch_from monitoring.mlflow".split(),
)
def test_an_empty_key_is_refused(key):
    for override in (f"{key}=", f"{key}= ", f"{key}=$EMPTY", {key: ""}, {key: Path("")}):  # noqa: PTH201
        with pytest.raises(UserError, match=f"{key}: The path is empty"):
            read_settings("gpt-tiny", [override])


def test_an_empty_path_is_refused_at_any_depth_and_in_python(trained, cli):
    for values in (
        {"extends": ""},
        {"data.train": ["a", ""]},
        {"data.valid": {"news": {"path": "$EMPTY"}}},
        {"phases": [{"after_step": 1, "data.train": [{"path": Path()}]}]},
    ):
        with pytest.raises(UserError, match="The path is empty"):
            maskwork.train(values)
    for call in (maskwork.train, maskwork.load, maskwork.load(trained("gpt")).export):
        for empty in ("", Path()):
            with pytest.raises(UserError, match="The path is empty"):
                call(empty)
    Path("a.txt").write_text("text")
    assert "empty choice" in cli("data", "prepare", "{a.txt,}", "--out", "corpus").err
    assert read_settings({"data.train": "."})["data"]["train"] == "."
