"""Corpora of pairs: what rows hold, which pairs an epoch reads, and what is refused."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from maskwork.data_pipeline.loader.positions import DataPosition
from maskwork.errors import UserError
from tests.embedders import pairs, source, written
from tests.recipes import prepared

RECORDS = pairs(240, lambda number: number % 3)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return written(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", RECORDS)


def inputs_of(train, out, rows=4, valid=(), **objective):
    data = {"train": train, "valid": dict(valid), "vocab_size": 500, "seq_len": 128}
    settings = {"model": {"family": "gpt"}, "data": data, "batch": {"global_size": rows}, "out": str(out)}
    return prepared(settings | {"objective": {"name": "contrastive", **objective}})[1]


def texts_of(example, inputs):
    row = example.inputs
    return tuple(
        inputs.tokenizer.vocabulary.decode(row.ids[row.document == n]).strip() for n in np.unique(row.document)
    )


def rows_of(mixture, inputs, batches, rows=4):
    return [
        texts_of(each, inputs) for batch in islice(mixture.batches(range(rows)), batches) for each in batch.examples
    ]


def test_every_pair_is_trained_on_or_held_out_whole_and_with_its_prompts(file, tmp_path):
    inputs = inputs_of([source(file)], tmp_path, rows=1, query_prompt="Q: ", document_prompt="D: ")
    (valid,) = inputs.loaders.valid
    held_out = rows_of(valid, inputs, valid.sources[0].examples, rows=1)
    epoch = rows_of(inputs.loaders.train, inputs, len(RECORDS) - len(held_out), rows=1)
    expected = [("Q: " + x["query"], *("D: " + text for text in (x["document"], *x["hard"]))) for x in RECORDS]
    assert held_out and Counter(epoch + held_out) == Counter(expected)


def test_other_lanes_read_on_with_the_pairs_that_are_unread(file, tmp_path):
    before, after = (inputs_of([source(file)], tmp_path, rows) for rows in (4, 1))
    *_, last = islice(before.loaders.train.batches(range(4)), 20)
    read, cursors = rows_of(before.loaders.train, before, 20), tuple(last.cursors[:, -1].tolist())
    (pairs_source,) = after.loaders.train.sources
    pairs_source.resume_from(DataPosition("", cursors=cursors, backward=(False,) * 4))
    # Up to three tokens of an epoch are in no lane, and one pair may start there.
    left = len(RECORDS) - after.loaders.valid[0].sources[0].examples - len(read) - 1
    read += rows_of(after.loaders.train, after, left, rows=1)
    assert len(set(read)) == len(read)


def test_a_step_takes_one_source_and_a_file_may_be_read_both_ways(file, tmp_path):
    reversed_ = source(file, input="document", target="query", negatives=None)
    inputs = inputs_of([source(file), reversed_], tmp_path)
    queries, drawn = {record["query"] for record in RECORDS}, set()
    for batch in islice(inputs.loaders.train.batches(range(4)), 20):
        (component,) = set(batch.components)
        drawn.add(component)
        assert all(texts_of(example, inputs)[component] in queries for example in batch.examples)
    assert drawn == {0, 1} and len(inputs.loaders.valid) == 2


def test_too_many_negatives_are_drawn_from(tmp_path):
    records = [record | {"hard": ["one", "two", "three"]} for record in RECORDS]
    inputs = inputs_of([source(written(tmp_path / "pairs.jsonl", records))], tmp_path, max_negatives=1)
    assert {texts[2:] for texts in rows_of(inputs.loaders.train, inputs, 20)} == {("one",), ("two",), ("three",)}


def test_a_named_set_loses_the_pairs_that_are_trained_on(tmp_path):
    train, valid = written(tmp_path / "train.jsonl", RECORDS[:200]), written(tmp_path / "valid.jsonl", RECORDS[100:])
    inputs = inputs_of([source(train)], tmp_path, valid={"other": source(valid)})
    (mixture,) = inputs.loaders.valid
    scored = set(rows_of(mixture, inputs, 35))
    assert len(scored) >= 40 and not scored & set(rows_of(inputs.loaders.train, inputs, 150))


def test_a_prepared_corpus_gives_the_rows_of_its_file_and_refuses_other_uses(file, corpus, cli, tmp_path):
    fields = ("--input", "query", "--target", "document", "--negatives", "hard", "--query-prompt", "Q: ")
    folder = str(tmp_path / "pairs")
    assert cli("data", "prepare", file, "--out", folder, "--vocab-size", 500, *fields).status == 0
    both = [inputs_of(train, tmp_path, query_prompt="Q: ") for train in ([folder], [source(file)])]
    assert rows_of(both[0].loaders.train, both[0], 5) == rows_of(both[1].loaders.train, both[1], 5)
    for train, objective, message in (
        (folder, {}, "objective.query_prompt='Q: '"),
        (folder, {"name": "causal_lm"}, "only objective.name=contrastive reads"),
        (source(file), {"name": "causal_lm"}, "only objective.name=contrastive reads 'negatives'"),
        (str(corpus), {}, "holds plain text"),
        (str(file), {}, "Name the fields"),
        (source(file, negatives="hrad"), {}, "no field 'hrad'"),
    ):
        with pytest.raises(UserError, match=message):
            inputs_of([train], tmp_path, **objective)
    with pytest.raises(UserError, match="fewer than one batch of 256"):
        inputs_of([source(file)], tmp_path, rows=256)


def test_a_text_of_which_the_tokenizer_leaves_nothing_shifts_no_other(cli, tmp_path):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    tokenizer = Tokenizer(models.WordPiece({word: n for n, word in enumerate(["[UNK]", *"abc"])}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    rows = [("\x01", "a", ["b"]), ("a", "b", ["\x01", None, "c"]), ("b", "\x01", ["c"]), ("c", ["a", "b"], None)]
    file = written(tmp_path / "pairs.jsonl", [dict(zip("qdn", row, strict=True)) for row in rows])
    fields = ("--input", "q", "--target", "d", "--negatives", "n", "--tokenizer", tmp_path / "tokenizer.json")
    assert (ended := cli("data", "prepare", file, "--out", tmp_path / "out", *fields)).status == 0, ended.err
    dumped = [json.loads(line)["text"] for line in cli("data", "dump", tmp_path / "out").out.splitlines()]
    assert dumped == ["a\nb\nc", "c\na", "c\nb"]


def test_the_preview_names_a_rows_texts(file, cli):
    settings = (f"data.train={json.dumps([source(file)])}", "objective.name=contrastive", "objective.query_prompt=Q: ")
    ended = cli(
        "data", "preview", "gpt-tiny", *settings, "data.vocab_size=500", "data.seq_len=128", "--count", 8, "--json"
    )
    by_query = {"Q: " + record["query"]: [record["document"], *record["hard"]] for record in RECORDS}
    for example in json.loads(ended.out)["examples"]:
        others = [text.strip() for name, text in example.items() if name.startswith(("document", "negative"))]
        assert others == by_query[example["query"].strip()]
