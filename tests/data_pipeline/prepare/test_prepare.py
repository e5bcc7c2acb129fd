import functools
import gzip
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.prepare import parts, tokenizer_sample
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer
from maskwork.data_pipeline.readers import find_inputs
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer
from maskwork.data_pipeline.tokenizer.vocabulary import vocabulary_of
from maskwork.errors import UserError
from tests.corpus import documents
from tests.ranks import launch

SMALL_SHARDS = (
    "from maskwork.data_pipeline.prepare import job, parts; job._LEAST_TURN_BYTES = 9000; "
    "parts.SHARD_CHARACTERS, parts.PART_BYTES = 9000, 60000"
)


def dumped(folder):
    return ["".join(parts) for parts in Corpus(folder).documents()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").mkdir()
    for number, text in enumerate(documents()):
        (tmp_path / "in" / f"{number:03}.txt").write_text(text)
    return tmp_path / "in"


@settings(max_examples=25)
@given(
    st.lists(
        st.text(min_size=1) | st.sampled_from(["<unk> </s><extra_id_0>[NLU]", "  \n\n", "长江" * 99]),
        min_size=1,
        max_size=5,
    )
)
def test_any_text_comes_back_and_yields_no_special_id(corpus, tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("any")
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    manifest = Preparation(find_inputs([folder / "a.jsonl"]), folder / "out", load_tokenizer(corpus)).run()
    assert dumped(folder / "out") == texts and manifest.documents == len(texts)
    made = Corpus(folder / "out")
    assert not vocabulary_of(made.tokenizer).special & {
        token for block in range(made.blocks) for token in made.block(block).tokens
    }


def test_plain_webdataset_reads_the_shards(corpus):
    samples = list(webdataset.WebDataset(str(corpus / "00000-00000.tar"), shardshuffle=False).decode())
    tokens = np.concatenate([sample["tokens.npy"] for sample in samples])
    assert load_tokenizer(corpus).decode(tokens.tolist()) == "".join(documents())


def test_the_shards_are_the_same_bytes_for_any_number_of_workers(files, tmp_path):
    program = [
        sys.executable,
        "-c",
        f"{SMALL_SHARDS}; from maskwork.launcher.cli import main; main()",
        "data",
        "prepare",
        files,
        "--vocab-size",
        "500",
        "--out",
    ]
    subprocess.run([*program, tmp_path / "1"], check=True, env=os.environ | {"RAYON_NUM_THREADS": "1"})
    for workers in ("2", "5"):
        subprocess.run(
            [Path(sys.executable).with_name("mpirun"), "-n", workers, *program, tmp_path / workers],
            check=True,
            timeout=120,
        )
        assert contents(tmp_path / workers) == contents(tmp_path / "1")
    assert len(list((tmp_path / "1").glob("00001-*.tar"))) > 1 and dumped(tmp_path / "1") == documents()


def test_short_documents_are_tokenised_a_few_at_a_time_into_the_same_bytes(corpus, tmp_path, monkeypatch):
    rng = random.Random(0)
    texts = ["".join(rng.choices(["\n", "a", ". ", " B", "好"], k=rng.randint(1, 4))) for _ in range(400)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    job = functools.partial(Preparation, find_inputs([tmp_path / "a.jsonl"]), tokenizer=load_tokenizer(corpus))
    job(tmp_path / "whole").run()
    sizes, tokenize = [], TextTokenizer.tokenize
    monkeypatch.setattr(parts, "_PIECES_AT_ONCE", 3)
    monkeypatch.setattr(TextTokenizer, "tokenize", lambda self, x: sizes.append(len(x)) or tokenize(self, x))
    job(tmp_path / "split").run()
    assert max(sizes) == 3 and contents(tmp_path / "split") == contents(tmp_path / "whole")


def test_the_bad_records_of_all_parts_are_listed_in_order(corpus, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text('{"text": "good"}\n{"text": "fine"}\n{bad\n{"text": "also"}\n')
    monkeypatch.setattr(parts, "PART_BYTES", 1)
    job = Preparation(find_inputs([tmp_path / "*.jsonl"]), tmp_path / "out", load_tokenizer(corpus), skip_bad=True)
    assert job.run().bad_records == 2 and not list(job.out.glob(".0*"))
    first, second = (job.out / "bad-records.txt").read_text().splitlines()
    assert "a.jsonl" in first and "b.jsonl" in second


def test_a_tokenizers_sample_has_a_bounded_number_of_words_and_ordinary_text_is_whole(monkeypatch):
    assert list(tokenizer_sample.with_bounded_words(documents())) == documents()
    texts = [f"Item {number:06d}, 好。" for number in range(1000)]
    monkeypatch.setattr(tokenizer_sample, "_DISTINCT_CHARACTERS", 700)
    monkeypatch.setattr(tokenizer_sample, "SAMPLE_CHARACTERS", sum(map(len, texts)))
    kept = list(tokenizer_sample.with_bounded_words(texts))
    whole = [index for index, text in enumerate(kept) if text == texts[index]]
    assert len(whole) == 99 and whole[-1] > 950 and kept.count("Item, 好。") == 1000 - 99


def die_in_the_fourth_shard(rank):
    exec(SMALL_SHARDS)
    finish = parts.ShardWriter.finish
    parts.ShardWriter.finish = lambda writer: (
        os.kill(os.getpid(), signal.SIGKILL) if writer.path.stem == "00000-00003" else finish(writer)
    )


def test_a_killed_job_keeps_its_finished_shards(files, tmp_path, cli, monkeypatch):
    command = ("data", "prepare", files, "--vocab-size", 500, "--out")
    assert launch(*command, tmp_path / "out", before=die_in_the_fourth_shard).status == -signal.SIGKILL
    kept = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("*.tar")}
    assert "not fully prepared" in cli("data", "verify", tmp_path / "out").err
    assert "other files or settings" in cli(*command, tmp_path / "out", "--documents", "line").err
    monkeypatch.setattr(parts, "SHARD_CHARACTERS", 9000)
    monkeypatch.setattr(parts, "PART_BYTES", 60000)
    assert cli(*command, tmp_path / "out").status == cli(*command, tmp_path / "whole").status == 0
    assert len(kept) == 3 and kept == {path: path.stat().st_mtime_ns for path in kept}
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_nothing_is_overwritten_and_nothing_is_made_of_nothing(corpus, text_file, tmp_path, cli):
    before = contents(corpus)
    (tmp_path / "empty.txt").touch()
    for arguments, message in (
        ((text_file, "--out", corpus), "already exists"),
        ((tmp_path / "missing.txt", "--out", tmp_path / "out"), "missing.txt does not exist"),
        ((tmp_path / "empty.txt", "--out", tmp_path / "out"), "no text"),
        ((text_file, "--out", tmp_path / "out", "--encoding", "klingon"), "not an encoding"),
        ((text_file, "--out", tmp_path / "out", "--vocab-size", 10), "at least 394"),
    ):
        result = cli("data", "prepare", *arguments)
        assert result.status == 2 and message in result.err
    assert contents(corpus) == before


def test_any_cut_flip_or_loss_of_a_shard_is_named(corpus, tmp_path, cli):
    (tmp_path / "a.txt").write_text(documents()[1])
    Preparation(find_inputs([tmp_path / "a.txt"]), tmp_path / "out", load_tokenizer(corpus)).run()
    shard = tmp_path / "out" / "00000-00000.tar"
    whole = shard.read_bytes()
    cuts = [whole[:size] for size in range(0, len(whole), 512)]
    flips = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(0, len(whole), 97)]
    for damaged in [*cuts, *flips, None]:
        shard.unlink() if damaged is None else shard.write_bytes(damaged)
        with pytest.raises(UserError, match=shard.name):
            dumped(tmp_path / "out")
    for damaged, status in ((cuts[-1], 2), (flips[9], 2), (whole + bytes(512), 2), (whole, 0)):
        shard.write_bytes(damaged)
        result = cli("data", "verify", tmp_path / "out")
        assert result.status == status and (shard.name in result.err) == bool(status)


def test_a_newer_format_is_refused(corpus, tmp_path, cli):
    shutil.copytree(corpus, tmp_path / "new")
    (tmp_path / "new" / "manifest.json").write_text('{"format_version": 99}')
    assert "has format 99" in cli("data", "dump", tmp_path / "new").err


def expected_text(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    encoding = (
        "gbk"
        if "gbk" in path.name
        else "cp1252"
        if path.name in ("chesterton-ball.txt", "shakespeare-caesar.txt")
        else "utf-8-sig"
    )
    return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")


def expected_documents(path):
    if path.suffix == ".tar":
        with tarfile.open(path) as archive:
            return [
                gzip.decompress(archive.extractfile(member).read()).decode() for member in archive if member.isfile()
            ]
    return (
        [json.loads(line)["text"] for line in expected_text(path).split("\n") if line]
        if "c4" in path.name
        else [expected_text(path)]
    )


@pytest.mark.parametrize(
    "part",
    [
        "chinese",
        "shards",
        pytest.param("english", marks=pytest.mark.slow),
        pytest.param("translation", marks=pytest.mark.slow),
    ],
)
def test_public_corpora_come_back_exactly(part, corpora, tmp_path, cli):
    assert (
        json.loads(cli("data", "prepare", corpora / part, "--out", tmp_path, "--vocab-size", 3000, "--json").out)[
            "unknown_tokens"
        ]
        == 0
    )
    paths = sorted(path for path in (corpora / part).rglob("*") if path.is_file())
    got = [json.loads(line)["text"] for line in cli("data", "dump", tmp_path).out.splitlines()]
    matches = got == [text for path in paths for text in expected_documents(path)]
    assert matches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "field", "count"),
    [
        ("classification/sst2/train.tsv.gz", None, 67349),
        ("classification/mrpc/train.tsv.gz", "#2 String", 3668),
        ("classification/qnli/dev.tsv.gz", None, 5463),
        ("classification/qnli/train-sample.json.gz", "text_b", 8999),
        ("qa/squad-dev-v1.1.json.gz", None, 2067),
        ("qa/xquad.zh.json.gz", None, 240),
        ("qa/squad-train-sample.no-offsets.json.gz", None, 800),
        ("summarisation/scitldr/dev.jsonl.gz", "source", 619),
    ],
)
def test_public_task_files_prepare_too(name, field, count, corpora, corpus, tmp_path, cli):
    result = cli(
        "data",
        "prepare",
        corpora / name,
        "--out",
        tmp_path,
        "--tokenizer",
        corpus,
        "--json",
        *["--text-field", field] * bool(field),
    )
    assert json.loads(result.out)["documents"] == len(dumped(tmp_path)) == count


def test_many_empty_files_are_said_to_hold_no_text(corpus, tmp_path):
    for number in range(70):
        (tmp_path / f"{number}.txt").touch()
    with pytest.raises(UserError, match="There is no text"):
        Preparation(find_inputs([tmp_path]), tmp_path / "out", load_tokenizer(corpus)).run()
