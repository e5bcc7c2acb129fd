"""Exports in 16 bits, as an average of checkpoints, and with the other files of the model that they descend from."""

import json
import shutil

import pytest
import sentencepiece
import torch
import transformers
from torch.optim.swa_utils import AveragedModel

import maskwork
from maskwork.checkpoint.source_files import SourceFiles
from maskwork.errors import UserError
from tests.checkpoint.published import make_tokenizer, publish
from tests.checkpoint.support import edit_weights
from tests.ranks import launch

EVERY_STEP = ("checkpoint.every=1", "checkpoint.keep=6")
ONE_STEP = ("train.steps=1", "optimizer.warmup=0", "batch.global_size=2", "data.seq_len=16", "monitoring.port=0")


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_16_bit_model_leaves_as_it_came(name, dtype, tmp_path, cli):
    source = publish(tmp_path / "source", "Llama", "ForCausalLM")
    in_transformers(source).to(dtype).save_pretrained(source)
    assert cli("export", source, "--out", tmp_path / "out", "--dtype", name).status == 0
    exported = in_transformers(tmp_path / "out")
    assert exported.dtype == dtype
    torch.testing.assert_close(exported.state_dict(), in_transformers(source).state_dict(), atol=0, rtol=0)


def test_a_dtype_that_cannot_hold_the_model_is_refused(trained, tmp_path):
    source = publish(tmp_path / "source", "Llama", "ForCausalLM")
    edit_weights(source, lambda state: state | {"model.norm.weight": state["model.norm.weight"] + 1e5})
    for model, dtype, message in (
        (source, "fp16", "too large for fp16"),
        (source, "bfloat16", "Did you mean 'bf16'"),
        (trained("elmo"), "bf16", "take only fp32"),
    ):
        with pytest.raises(UserError, match=message):
            maskwork.load(model).export(tmp_path / "out", dtype=dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(("suffix", "steps"), [("", (4, 5, 6)), ("/checkpoints/step-00000003", (1, 2, 3))])
@pytest.mark.parametrize("as_url", [False, True])
def test_an_average_is_that_of_torch(suffix, steps, as_url, trained, tmp_path, cli, model_cache):
    run = trained("gpt", *EVERY_STEP)
    assert (
        cli("export", f"{run.as_uri() if as_url else run}{suffix}", "--out", tmp_path / "mean", "--average", 3).status
        == 0
    )
    expected = None
    for step in steps:
        maskwork.load(run / f"checkpoints/step-{step:08d}").export(tmp_path / str(step))
        expected = expected or AveragedModel(in_transformers(tmp_path / str(step)))
        expected.update_parameters(in_transformers(tmp_path / str(step)))
    torch.testing.assert_close(
        in_transformers(tmp_path / "mean").state_dict(), expected.module.state_dict(), atol=1e-6, rtol=0
    )
    assert f"mean of the weights after steps {'; '.join(map(str, steps))}" in (tmp_path / "mean/README.md").read_text()


def test_an_average_needs_its_checkpoints(trained, tmp_path):
    model = maskwork.load(trained("gpt", *EVERY_STEP))
    with pytest.raises(UserError, match="only the checkpoints of steps 1, 2, 3, 4, 5, 6"):
        model.export(tmp_path / "out", average=7)
    model.export(tmp_path / "out")
    with pytest.raises(UserError, match="no checkpoints to average"):
        maskwork.load(tmp_path / "out").export(tmp_path / "again", average=2)


def test_checkpoints_that_compute_differently_are_not_averaged(trained, tmp_path):
    run = trained("llama", "checkpoint.every=3", "phases=[{after_step: 3, model: {rope_base: 50}}]")
    with pytest.raises(UserError, match="between steps 3 and 6"):
        maskwork.load(run).export(tmp_path / "out", average=2)


def test_a_bidirectional_gpt_is_imported_as_one_and_names_its_version(tmp_path, cli):
    source = publish(tmp_path / "source", "GPT2", "LMHeadModel", is_causal=False)
    assert "needs transformers 5.3" in cli("export", source, "--out", tmp_path / "out").err
    model = maskwork.load(tmp_path / "out")
    expected = in_transformers(source)(torch.tensor([model.tokenizer.encode("the ship").ids])).logits[0]
    torch.testing.assert_close(model.logits(["the ship"])[0], expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def t5_source(text_file, tmp_path):
    """A T5 with its SentencePiece model, a licence, and files that must not be published."""
    (source := tmp_path / "source").mkdir()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        input=text_file, model_prefix=source / "spiece", vocab_size=300, num_threads=1, minloglevel=2, **ids
    )
    publish(source, "T5", "ForConditionalGeneration", transformers.T5Tokenizer.from_pretrained(source))
    for name in ("LICENSE.txt", "tf_model.h5", "notes.txt"):
        (source / name).write_text(name)
    return source


def test_a_models_files_pass_through_runs_branches_and_stores(t5_source, text_file, tmp_path, cli, model_cache):
    kept = {name: (t5_source / name).read_bytes() for name in ("spiece.model", "LICENSE.txt")}
    command = ("train", "t5-tiny", f"data.train={text_file}", *ONE_STEP)
    store = (tmp_path / "store").as_uri()
    launch(*command, f"model.init_from={t5_source}", f"out={tmp_path}/first", f"checkpoint.remote={store}").ok()
    shutil.rmtree(t5_source), shutil.rmtree(tmp_path / "first")
    launch(*command, f"model.init_from={store}", f"out={tmp_path}/second").ok()
    launch(
        "train",
        tmp_path / "second/config.yaml",
        f"train.branch_from={tmp_path}/second",
        "train.steps=2",
        f"out={tmp_path}/branch",
    ).ok()
    ended = cli("export", tmp_path / "branch", "--out", out := tmp_path / "out")
    assert {name: (out / name).read_bytes() for name in kept} == kept
    assert "notes.txt, spiece.vocab, tf_model.h5" in ended.err and not (out / "notes.txt").exists()
    text, pieces = "The value of an expression.", sentencepiece.SentencePieceProcessor(str(out / "spiece.model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.encode(text, add_special_tokens=False) == pieces.encode(text)
    assert len(tokenizer) == len(tokenizer.get_vocab()) == len({*range(len(pieces)), *tokenizer.added_tokens_decoder})


def test_files_of_another_vocabulary_are_left_out(t5_source):
    own = maskwork.load(t5_source).tokenizer
    source = SourceFiles.of_folder(t5_source, own)
    own.add_special_tokens(["<mask>"])
    assert set(source.still_true(own, True, False).files) == {"spiece.model", "LICENSE.txt"}
    changed = source.still_true(make_tokenizer("T5").backend_tokenizer, True, False)
    assert set(changed.files) == {"LICENSE.txt"} and "spiece.model" in changed.others


@pytest.mark.parametrize(
    ("last", "trained", "task", "kept"),
    [
        ("2_Normalize", True, False, True),
        ("2_Normalize", True, True, False),
        ("2_Dense", False, False, True),
        ("2_Dense", True, False, False),
        ("../2_Dense", False, False, False),
    ],
)
def test_the_steps_of_sentence_transformers_stay_while_they_suit_the_weights(last, trained, task, kept, tmp_path):
    folder, paths = tmp_path / "model", {"": "Transformer", "1_Pooling": "Pooling", last: last.rpartition("_")[2]}
    files = {"modules.json": json.dumps([{"path": path, "type": f"models.{kind}"} for path, kind in paths.items()])}
    files |= {"1_Pooling/config.json": "{}", "sentence_bert_config.json": "{}"}
    files |= {f"{last}/config.json": "{}", f"{last}/model.safetensors": ""} if "Dense" in last else {}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (tmp_path / "kept.zip").write_bytes(SourceFiles.of_folder(folder, None).archive())
    source = SourceFiles.of_archive(tmp_path / "kept.zip").still_true(None, trained, task)
    assert set(source.files) == (set(files) if kept else set()) and ("1_Pooling" in source.others) != kept
