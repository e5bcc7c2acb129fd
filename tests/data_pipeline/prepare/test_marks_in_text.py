"""Separators and special tokens that a text spells, and files of token ids."""

import json

import numpy as np
import pytest

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.prepare.run_cache import PreparedCopies
from maskwork.data_pipeline.readers import ReadOptions, find_inputs, read_pieces
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer
from maskwork.errors import UserError
from tests.corpus import documents
from tests.data_pipeline.readers.test_readers import read, saved

STORIES = ["A hen.\n\nIts seeds.\n", "A fox <|endoftext|> ran.\n", "Long. " * 3000 + "\n"]


@pytest.mark.parametrize(
    "text",
    [
        "<|endoftext|>\n".join(STORIES),
        "<|endoftext|>\n".join(["", *STORIES, "\n"]),
        "  <|endoftext|> \n<|endoftext|>\n".join(STORIES) + "<|endoftext|>",
        "\ufeff" + "<|endoftext|>\n".join(["", *STORIES]).replace("\n", "\r\n"),
        json.dumps({"text": "<|endoftext|>\n".join(STORIES)}),
    ],
    ids=["between", "around", "padded and doubled", "from Windows", "in a record"],
)
def test_a_line_with_the_end_token_ends_a_document(text, tmp_path):
    assert read(saved(tmp_path, "a.txt", text)) == STORIES


def test_another_separator_takes_its_place(tmp_path):
    path = saved(tmp_path, "a.txt", "a\n*+*\nb\n<|endoftext|>\nc\n\nd")
    assert read(path, separator="*+*") == ["a\n", "b\n<|endoftext|>\nc\n\nd"]
    assert read(path, separator="") == [path.read_text()]
    assert read(path, documents="block") == ["a\n*+*\nb", "c", "d"]
    assert read(path, documents="line", separator="*+*") == ["a", "b", "<|endoftext|>", "c", "d"]


def test_a_runs_raw_text_is_parted_at_its_tokenizers_end_token(corpus, tmp_path):
    files = find_inputs([saved(tmp_path, "a.txt", "</s>\n".join(STORIES))])
    copy = PreparedCopies(tmp_path / "cache", load_tokenizer(corpus)).of(files)
    assert ["".join(parts) for parts in Corpus(copy).documents()] == STORIES


@pytest.mark.parametrize("are_meant", [False, True])
def test_spelled_special_tokens_are_counted_and_may_be_meant(are_meant, corpus, cli, tmp_path):
    text, tokenizer = "One <mask> of the words.</s>Two <mask>. " * 500, load_tokenizer(corpus)
    options = ["--tokenizer", corpus, "--out", tmp_path / "out", "--json", *["--keep-special-tokens"] * are_meant]
    ended = cli("data", "prepare", saved(tmp_path, "a.txt", text), *options)
    assert json.loads(ended.out)["spelled_special_tokens"] == {"<mask>": 1000, "</s>": 500}
    assert "<mask> (1,000), </s> (500)" in ended.err and ("--keep-special-tokens" in ended.err) != are_meant
    prepared, tokenizer.encode_special_tokens = Corpus(tmp_path / "out"), not are_meant
    assert [token for n in range(prepared.blocks) for token in prepared.block(n).tokens] == tokenizer.encode(text).ids


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<i8"])
@pytest.mark.parametrize(
    "ids_of", ["characters", "a small vocabulary", "a large one", "one without low ids", "mostly unknown"]
)
def test_token_ids_are_not_taken_for_text(ids_of, dtype, corpus, tmp_path):
    text, ranks = "".join(documents()[:9]), np.random.default_rng(0).zipf(1.2, 9000) % 30000
    ids = {
        "characters": np.unique(list(text), return_inverse=True)[1],
        "a small vocabulary": load_tokenizer(corpus).encode(text).ids,
        "a large one": ranks * 11 % 50257,
        "one without low ids": 1000 + ranks * 7 % 29000,
        "mostly unknown": np.where(ranks % 3, 100, 1610 + ranks % 90),
    }[ids_of]
    with pytest.raises(UserError, match="token ids"):
        read(saved(tmp_path, "train", np.array(ids, dtype).tobytes()))


def test_nor_are_arrays_or_records_of_them(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(65, 91, dtype="u2"))
    records = [
        saved(tmp_path, f"{key}.jsonl", json.dumps({key: [5, 6, 7], "id": "a"})) for key in ("input_ids", "text")
    ]
    for file in find_inputs([tmp_path / "a.npy", *records]):
        with pytest.raises(UserError, match="token ids"):
            list(read_pieces(file, ReadOptions()))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["Naïve café, “quoted”.\n" * 9, "Привет, мир. И еще раз, и да.\n" * 9])
def test_wide_text_without_a_byte_order_mark_is_still_read(text, encoding, tmp_path):
    assert read(saved(tmp_path, "a.txt", text.encode(encoding))) == [text]
