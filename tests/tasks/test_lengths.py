"""A task's limits follow the model, the examples and each other, and whatever they cut is reported."""

import json
from pathlib import Path

import pytest

import maskwork
from maskwork.tasks.base import Files
from maskwork.tasks.registry import TASKS, open_task
from tests.journeys.support import json_lines, language_model, sentences
from tests.ranks import launch
from tests.tasks.support import finetune


def for_training(kind, model, path, *overrides):
    task = open_task(TASKS[kind], model, overrides, str(path), Path("unused"), inherit=False)
    items = task.load(Files(str(path)))
    return task.for_training(items).sized_for(items), items


@pytest.mark.parametrize(("architecture", "options"), [("T5", {}), ("Bert", {"type_vocab_size": 6})])
def test_long_targets_are_whole_and_so_are_outputs(architecture, options, tmp_path):
    model = language_model(tmp_path / "model", architecture, **options)
    path = json_lines(tmp_path / "a.jsonl", [{"source": "ship " * 300, "target": "river " * 100}])
    task, items = for_training("seq2seq", model, path)
    assert task.cuts(items) == [[]] and task.settings.max_target == task.settings.decoding.max_new_tokens > 100
    assert for_training("seq2seq", model, path, "task.max_target=128")[0].settings.decoding.max_new_tokens == 128
    task, items = for_training("seq2seq", model, path, "task.max_target=41")
    ((cut,),) = task.cuts(items)
    assert cut.key == "task.max_target" and cut.lost == len(task.rows.encode(["river " * 100])[0]) - 40


def test_a_long_question_and_a_long_answer_fit(tmp_path, caplog):
    answer = " ".join(["river"] * 50)
    entry = {"context": f"the ship {answer} north", "question": "crew " * 90, "answers": [answer]}
    model, path = language_model(tmp_path / "model", "Bert"), json_lines(tmp_path / "a.jsonl", [entry])
    task, items = for_training("qa", model, path)
    assert task.cuts(items) == [[]] and task.settings.max_answer == 50
    task, items = for_training("qa", model, path, "data.seq_len=128", "task.max_answer=30")
    assert task.report_truncation(items, "a") == 1
    assert "26 tokens to data.seq_len=128. The longest needs data.seq_len=180" in caplog.text
    assert "20 tokens to task.max_answer=30" in caplog.text


def test_a_tie_keeps_the_last_step_and_predict_marks_what_is_cut(cli, tmp_path):
    model = language_model(tmp_path / "model", "Bert", max_position_embeddings=32)
    same = json_lines(tmp_path / "same.jsonl", [{"text": "a ship", "label": label} for label in "ab" * 8])
    command = ("finetune", "classify", model, "--train", same, "--valid", same, "--out", tmp_path / "run")
    ended = launch(*command, "batch.global_size=8", "monitoring.port=0", "--json").ok()
    assert json.loads(ended.out)["best_step"] == 6
    assert "made the model no better" in ended.err and "16 of the 16 examples of --valid" in ended.err
    (tmp_path / "new.txt").write_text("a ship\n" + "ship " * 40)
    ended = cli("predict", "classify", tmp_path / "run", "--data", tmp_path / "new.txt")
    assert [json.loads(line).get("truncated") for line in ended.out.splitlines()] == [None, 10]
    assert "lose 10 tokens to data.seq_len=32" in ended.err and "only 32 positions" in ended.err


def test_an_export_writes_as_its_run_does_and_an_unfinished_output_is_marked(cli, tmp_path):
    model, run, export = language_model(tmp_path / "model", "Llama"), tmp_path / "run", tmp_path / "export"
    texts = sentences(2, words=3)
    path = json_lines(tmp_path / "a.jsonl", [{"asked": text, "said": "ab"} for text in texts] * 8)
    fields = ("task.input=asked", "task.target=said", "task.prefix=say: ", "task.max_target=5")
    finetune("seq2seq", model, path, path, run, *fields, "train.steps=1")
    maskwork.load(run).export(export)
    of_run, of_export = (cli("predict", "seq2seq", saved, "--data", path, "--limit", 2) for saved in (run, export))
    assert of_run.out == of_export.out and "cut off by task.decoding.max_new_tokens=5" in of_export.err
    lines = list(map(json.loads, of_run.out.splitlines()))
    assert all(line["unfinished"] for line in lines)
    written = json.loads(cli("generate", export, *texts, "--json").out)["outputs"]
    assert [text.strip() for text in written] == [line["prediction"] for line in lines]


def test_t5_keeps_its_prompt_whatever_file_it_is_given(cli, tmp_path):
    model, run, export = language_model(tmp_path / "model", "T5"), tmp_path / "run", tmp_path / "export"
    texts = sentences(16, words=3)
    path = json_lines(tmp_path / "sst2.jsonl", [{"sentence": text, "label": n % 2} for n, text in enumerate(texts)])
    finetune("classify", model, path, path, run, "train.steps=1")
    maskwork.load(run).export(export)
    (tmp_path / "plain.txt").write_text("\n".join(texts))
    expected = cli("predict", "classify", run, "--data", path)
    assert "T5's prompt and words for sst2" in expected.err
    assert cli("predict", "classify", export, "--data", tmp_path / "plain.txt").out == expected.out
