"""Opening a model whose files are copied, shared, broken or going away."""

import json
import os
import shutil
import stat
import sys

import pytest
import torch

import maskwork
from maskwork.checkpoint.format import Checkpoint, write_rank_file
from maskwork.errors import UserError
from maskwork.launcher.console import print_result
from maskwork.model_parallel.param_spec import Box
from maskwork.runs.directory import CheckpointDir
from tests.checkpoint.published import publish
from tests.checkpoint.support import edit_weights
from tests.ranks import launch


def test_weight_files_get_the_mode_that_the_umask_gives(trained, tmp_path):
    model, before = maskwork.load(trained("gpt")), os.umask(0o027)
    try:
        model.export(tmp_path / "export")
        write_rank_file(tmp_path / "step", 0, {("weights/a", Box(0, 1, 0, 1)): torch.ones(1, 1)}, {})
    finally:
        os.umask(before)
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*/*.safetensors")] == [0o640] * 2


def test_a_checkpoint_that_is_pruned_meanwhile_is_not_called_damaged(trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained("gpt"), tmp_path / "run")
    checkpoints, model = CheckpointDir(run), maskwork.load(run)
    verify = Checkpoint.verify

    def pruned_first(checkpoint, *share):
        checkpoint.folder.rename(checkpoint.folder.with_suffix(".old"))
        verify(checkpoint, *share)

    monkeypatch.setattr(Checkpoint, "verify", pruned_first)
    for read in (checkpoints.newest, lambda: model.generate(["a"])):
        with pytest.raises(UserError, match="is gone: a run that is still going"):
            read()


def test_a_copied_checkpoint_asks_for_its_own_tokenizer(trained, tmp_path, corpus):
    run = trained("gpt")
    shutil.copy(corpus / "tokenizer.json", tmp_path)  # It lies where a run's would, but this is no run.
    copy = shutil.copytree(CheckpointDir(run).newest().folder, tmp_path / "kept" / "best")
    with pytest.raises(UserError, match=f"Copy tokenizer.json into {copy} from the run"):
        maskwork.load(copy).generate(["a"])
    shutil.copy(run / "tokenizer.json", copy)
    (tmp_path / "kept" / "link").symlink_to(CheckpointDir(run).newest().folder)
    outputs = [maskwork.load(model).generate(["a"], max_new_tokens=4) for model in (run, copy, copy.with_name("link"))]
    assert outputs[0] == outputs[1] == outputs[2]


def test_a_weight_that_is_not_finite_is_refused_by_every_command(text_file, tmp_path, cli):
    model, name = publish(tmp_path / "model", "GPT2", "LMHeadModel"), "transformer.h.1.mlp.c_fc.bias"
    edit_weights(model, lambda state: state | {name: state[name].index_fill(0, torch.tensor(3), torch.nan)})
    (data := tmp_path / "data.csv").write_text("text,label\nthe ship,sea\nthe river,land\n")
    for ended in (
        cli("generate", model, "a"),
        cli("embed", model, "--input", data, "--out", tmp_path / "out.hdf5"),
        launch("evaluate", "lm", model, "--data", text_file, "--json"),
        launch("finetune", "classify", model, "--train", data, "--valid", data, "--out", tmp_path / "run"),
    ):
        assert ended.status == 2 and "blocks.1.feed_forward.expand.bias of" in ended.err and "holds NaN" in ended.err


def test_finite_weights_that_overflow_give_no_answer(text_file, tmp_path):
    model, name = publish(tmp_path, "GPT2", "LMHeadModel"), "transformer.h.0.attn.c_attn.weight"
    edit_weights(model, lambda state: state | {name: state[name].sign() * 3e38})
    with pytest.raises(UserError, match="computes NaN"):
        maskwork.load(model).generate(["the ship"])
    ended = launch("evaluate", "lm", tmp_path, "--data", text_file, "--limit", 2)
    assert ended.status == 2 and "computes NaN" in ended.err


def test_no_model_is_scored_beyond_its_positions(text_file, tmp_path):
    ended = launch("evaluate", "lm", publish(tmp_path, "GPT2", "LMHeadModel"), "--data", text_file, "data.seq_len=200")
    assert ended.status == 2 and "has 128 positions" in ended.err


def test_a_run_that_trained_its_own_tokenizer_does_not_need_transformers(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert len(maskwork.load(trained("gpt")).generate(["a"], max_new_tokens=2)) == 1


def test_json_has_null_for_a_number_that_it_cannot_spell(capsys):
    print_result({"loss": float("nan"), "scores": [1.5, float("inf")]}, "", as_json=True)
    assert json.loads(capsys.readouterr().out) == {"loss": None, "scores": [1.5, None]}


def test_evaluate_and_attack_use_the_back_end_that_is_set(text_file, tmp_path):
    reader = publish(tmp_path / "reader", "Bert", "ForQuestionAnswering")
    answers = {"text": ["north"], "answer_start": [15]}
    question = {"id": "1", "context": "the ship sails north", "question": "the ship?", "answers": answers}
    (data := tmp_path / "questions.jsonl").write_text(json.dumps(question))
    for command in (
        ("evaluate", "lm", publish(tmp_path / "writer", "GPT2", "LMHeadModel"), "--data", text_file),
        ("evaluate", "qa", reader, "--data", data),
        ("attack", reader, "--data", data, "--out", tmp_path / "attacked.json"),
    ):
        assert "The apex back end cannot run on cpu" in launch(*command, "train.backend=apex").err
