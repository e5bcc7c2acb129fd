import io
import json
import tarfile
from pathlib import Path

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.prepare import parts
from maskwork.data_pipeline.readers import ReadOptions, find_inputs, read_pieces
from tests.corpus import documents


def test_every_token_has_its_file_and_id_wherever_shards_cut_documents(corpus, tmp_path, cli, monkeypatch):
    texts = ["".join(documents()[:9]), *documents()[9:20]]
    ids = [f"文档-{number}" for number in range(6)] + [f"line {number + 1}" for number in range(6)]
    files = [tmp_path / "a.jsonl"] * 6 + [tmp_path / "b.jsonl"] * 6
    files[0].write_text("".join(json.dumps({"id": ids[n], "text": texts[n]}) + "\n" for n in range(6)))
    files[6].write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[6:]))
    monkeypatch.setattr(parts, "SHARD_CHARACTERS", 7000)
    assert cli("data", "prepare", files[0], files[6], "--out", tmp_path / "out", "--tokenizer", corpus).status == 0
    made = Corpus(tmp_path / "out")
    tokens = [token for number in range(made.blocks) for token in made.block(number).tokens.tolist()]
    found = made.origins(0, len(tokens))
    assert [(made.tokenizer.decode(tokens[start:stop]), *origin) for start, stop, origin in found] == [
        *zip(texts, map(str, files), ids, strict=True)
    ]
    assert found[0][1] > made.first_tokens[1]
    for offset in range(0, len(tokens), 97):
        assert made.origins(offset, offset + 1) == [(offset, offset + 1, o) for a, b, o in found if a <= offset < b]


def test_the_ids_of_each_format(tmp_path):
    def ids(name, content, **options):
        (tmp_path / name).write_bytes(content)
        pieces = read_pieces(find_inputs([tmp_path / name])[0], ReadOptions(**options))
        return [piece.origin.id for piece in pieces if piece.opens]

    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("pages/7.txt")).size = 2
        archive.addfile(member, io.BytesIO(b"hi"))
    wet = b"WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Record-ID: <urn:uuid:1>\r\nContent-Length: 2\r\n\r\nhi\r\n\r\n"
    assert ids("a.tar", packed.getvalue()) == ["pages/7"] and ids("a.wet", wet) == ["<urn:uuid:1>"]
    assert ids("a.csv", b"ID,text\n5,one\n,two\n") == ["5", "line 3"]
    assert ids("a.jsonl", b'{"id": 0, "text": "a"}\n\n{"id": null, "text": "b"}\n') == ["0", "line 3"]
    assert ids("wiki", b'<doc id="12" title="A">\nA\n</doc>\n') == ["12"]
    assert ids("a.txt", b"a\nb\n\n\nc\n", documents="block") == ["line 1", "line 5"]
    assert ids("a.txt", b"a\n<|endoftext|>\nb\n") == ["line 1", "line 1 #2"]


def test_an_earlier_corpus_has_none():
    assert Corpus(Path(__file__).parents[1] / "stored" / "3" / "corpus").origins(5, 90) == [(5, 90, None)]
