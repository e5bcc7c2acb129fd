"""`maskwork.finetune`, `evaluate` and `predict` beside their commands."""

import json

import pytest

import maskwork
from maskwork.tasks.commands.unused_settings import check_all_used


@pytest.fixture
def file(tmp_path):
    rows = "".join(f"the {word} number {n},{word}\n" for n in range(8) for word in ("class", "function"))
    (path := tmp_path / "examples.csv").write_text("text,label\n" + rows)
    return path


def test_each_returns_what_its_command_prints(trained, file, cli, tmp_path):
    def printed(*arguments):
        return json.loads(cli(*arguments, "--json").out)

    model, run, settings = trained("gpt"), tmp_path / "run", ("train.steps=2", "monitoring.port=0")
    result = maskwork.finetune("classify", model, *settings, {"seed": 3}, train=file, valid=file, out=run)
    files = ("--train", file, "--valid", file, "--out", tmp_path / "other")
    assert result == printed("finetune", "classify", model, *files, *settings, "seed=3") | {"out": str(run)}
    for function, task, on in (("evaluate", "classify", run), ("evaluate", "lm", model), ("predict", "classify", run)):
        assert getattr(maskwork, function)(task, on, data=file, limit=5) == printed(
            function, task, on, "--data", file, "--limit", 5
        )
    written = maskwork.predict("classify", run, data=file, out=tmp_path / "said.jsonl")
    assert written["examples"] == len((tmp_path / "said.jsonl").read_text().splitlines()) == 16


def test_they_refuse_what_their_commands_do(file):
    for call, message in (
        (lambda: maskwork.evaluate("clasify", "model", data=file), "Did you mean 'classify'"),
        (lambda: maskwork.evaluate("classify", "model", "data.tokenizer=gpt2", data=file), "does not use"),
        (lambda: maskwork.evaluate("classify", "model", data=file, limit=0), "at least 1"),
        (lambda: maskwork.predict("classify", "model", data=file, out=file), "would overwrite"),
        (lambda: maskwork.finetune("qa", "model", train=file, valid=file, out="s3://bucket"), "local path"),
    ):
        with pytest.raises(maskwork.UserError, match=message):
            call()


def test_train_graphs_counts_for_the_commands_that_decode(caplog):
    for command in ("finetune", "evaluate", "predict", "evaluate lm"):
        check_all_used(command, {"train": {"graphs": "off"}})
    assert caplog.messages == ["These settings have no effect on `evaluate lm`: train.graphs."]
