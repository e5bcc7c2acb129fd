"""Files as people save them give the documents of a clean file, or an error that names the place."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import tarfile

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from maskwork.data_pipeline.readers import ReadOptions, documents, find_inputs, read_pieces
from maskwork.errors import UserError

TEXTS = ["Naïve café, “quoted”; fine.", 'He said "no", twice', "滚滚长江东逝水", "two\nlines"]
LINES = TEXTS[:3]
JSONL = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))
CHINESE = "话说天下大势，分久必合，合久必分。这是一个人的故事，他在山中有一间房。" * 3
TRADITIONAL = "話說天下大勢，分久必合，合久必分。這是一個人的故事，他在山中有一間房。" * 3


def read(path, **options):
    texts = []
    for file in find_inputs([path]):
        for piece in read_pieces(file, ReadOptions(**options)):
            texts += [[]] * piece.opens
            texts[-1].append(piece.text)
    return ["".join(pieces) for pieces in texts]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def table(separator, header=("id", "text"), texts=TEXTS, **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, **options).writerows([header, *enumerate(texts)])
    return out.getvalue()


def tar(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return out.getvalue()


def parquet():
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"url": TEXTS[::-1], "text": TEXTS}), out)
    return out.getvalue()


FORMS = {
    "a.jsonl": JSONL,
    "c4.json.gz": gzip.compress(JSONL.encode()),
    "any-extension.data": JSONL,
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "two-frames.zst": zstandard.compress(JSONL.encode()[:50]) + zstandard.compress(JSONL.encode()[50:]),
    "bom-crlf-blanks.jsonl": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-bom.jsonl": JSONL.encode("utf-16-be"),
    "list.json": json.dumps([{"Text": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": [{"doc": {"body": text}} for text in TEXTS]}),
    "keyed.json": json.dumps({str(n): {"only": text, "n": n} for n, text in enumerate(TEXTS)}, indent=1),
    "a.csv": table(","),
    "semicolons.csv": table(";", ("ID", " TEXT ")),
    "all-quoted.tsv": table("\t", quoting=csv.QUOTE_ALL).encode("utf-16"),
    "title.csv": "Exported texts, 2024\r\n,\r\n" + table(",") + ",\r\n\r\n",
    "excel.csv": "\ufeffsep=|\r\n" + table("|"),
    "spaced.csv": "id, text\n" + "".join(f"{line[:2]} {line[2:]}\n" for line in table(",").split("\r\n")[1:-1]),
    "a.parquet": parquet(),
    "a.tar": tar(
        [
            (name, text.encode())
            for name, text in zip(("a.1.txt", "a.2.txt", "../é.txt", "../é.txt"), TEXTS, strict=True)
        ]
    ),
    "json.tar.gz": gzip.compress(
        tar([(f"{n}.json.gz", gzip.compress(json.dumps({"text": text}).encode())) for n, text in enumerate(TEXTS)])
    ),
    "two.tar": tar([("0.txt", TEXTS[0].encode())]) + tar([(f"{n}.txt", TEXTS[n].encode()) for n in (1, 2, 3)]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(name, tmp_path):
    assert read(saved(tmp_path, name, FORMS[name])) == TEXTS


def test_bare_quotes_stay(tmp_path):
    texts = ['"Yes," he said.', '"Unclosed', 'a 5" disk', '"whole"']
    assert read(saved(tmp_path, "glue.tsv", "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))) == texts


@given(
    st.lists(st.text("ab\"',;\t\n é", min_size=1, max_size=12).map(lambda text: f"x{text}"), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_writes_comes_back(tmp_path_factory, texts, separator):
    assert read(saved(tmp_path_factory.mktemp("csv"), "a.csv", table(separator, texts=texts))) == texts


def test_text_by_file_line_or_block(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 5)
    path = saved(tmp_path, "a.txt", "one two three\r\nfour\r\n \r\n\r\n五六七八九十，百千\r\n")
    assert read(path) == ["one two three\nfour\n \n\n五六七八九十，百千\n"]
    assert read(path, documents="line") == ["one two three", "four", "五六七八九十，百千"]
    assert read(path, documents="block") == ["one two three\nfour", "五六七八九十，百千"]


def test_folders_globs_and_braces(tmp_path):
    for number in (8, 9, 10):
        saved(tmp_path, f"part-{number:02}.txt", str(number))
    saved(tmp_path, ".hidden", "no")
    assert read(tmp_path) == read(tmp_path / "part-*.txt") == read(tmp_path / "part-{08..10}.txt") == ["8", "9", "10"]
    with pytest.raises(UserError, match=r"part-11\.txt does not exist"):
        read(tmp_path / "part-{08..11}.txt")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CHINESE, "gbk"),
        (TRADITIONAL, "big5"),
        ("x" * 300_000 + " " + CHINESE, "gbk"),
        ("It is the café of the town, and that’s that.", "cp1252"),
    ],
    ids=["gbk", "big5", "late gbk", "cp1252"],
)
def test_clear_legacy_encodings_are_detected_and_reported(text, encoding, tmp_path, cli):
    result = cli(
        "data",
        "prepare",
        saved(tmp_path, "old.txt", text.encode(encoding)),
        "--out",
        tmp_path / "out",
        "--vocab-size",
        400,
    )
    assert result.err.count("old.txt as ") == 1
    assert json.loads(cli("data", "dump", tmp_path / "out").out) == {"text": text}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, это длинный русский текст. " * 9, "cp1251"),
        ("Příliš žluťoučký kůň úpěl. " * 9, "cp1250"),
        ("안녕하세요, 오늘 날씨가 좋습니다. " * 9, "euc-kr"),
        ("今日はとても良い天気ですね。" * 9, "shift-jis"),
        ("中文", "gbk"),
    ],
    ids=lambda value: value[:9],
)
def test_unclear_encodings_are_refused_until_named(text, encoding, tmp_path):
    with pytest.raises(UserError, match=r"old\.txt is not valid Unicode.*--encoding"):
        read(saved(tmp_path, "old.txt", text.encode(encoding)))
    saved(tmp_path, "unicode.txt", text)
    assert read(tmp_path, encoding=encoding) == [text, text]


BAD = {
    "a.jsonl": ('{"text": "one"}\n{"text": \n{"text": "two"}\n', 2, "not valid JSON"),
    "null.jsonl": ('{"text": "one"}\n\n{"text": null}\n{"text": "two"}\n', 3, "null"),
    "field.jsonl": ('{"text": "one"}\n{"txet": "x"}\n{"text": "two"}\n', 2, "no field 'text'"),
    "surrogate.jsonl": ('{"text": "one"}\n{"text": "\\ud800"}\n{"text": "two"}\n', 2, "not valid"),
    "deep.jsonl": ('{"text": "one"}\n' + "[" * 100_000 + '\n{"text": "two"}\n', 2, "nested more than"),
    "a.csv": ("id,text\n1,one\n2,x,y\n3,two\n", 3, "3 cells"),
    "bytes.csv": ("id,text,é,è\n1,one,à,\n".encode() + b"2,\xff,,\n3,two,,\n", 3, "not valid"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_record_stops_the_job_or_is_listed(name, tmp_path, cli):
    content, line, problem = BAD[name]
    command = ("data", "prepare", saved(tmp_path, name, content), "--out", tmp_path / "out", "--vocab-size", 400)
    stopped = cli(*command)
    assert stopped.status == 2 and f"{name}, line {line}: " in stopped.err and problem in stopped.err
    assert json.loads(cli(*command, "--skip-bad", "--json").out)["bad_records"] == 1
    assert f"{name}, line {line}: " in (tmp_path / "out" / "bad-records.txt").read_text()
    assert cli("data", "dump", tmp_path / "out").out == '{"text": "one"}\n{"text": "two"}\n'


THREE = tar([(f"{n}.txt", b"text") for n in range(3)])


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("cut.gz", gzip.compress(JSONL.encode())[:-12], "damaged or cut short"),
        ("cut.zst", zstandard.compress(JSONL.encode())[:-5], "damaged or cut short"),
        ("cut.json", json.dumps(TEXTS)[:-1], "ends before its list"),
        ("cut.parquet", parquet()[:-20], "not readable Parquet"),
        ("at-a-header.tar", THREE[:2048], "cut short"),
        ("in-a-header.tar", THREE[:2100], "cut short"),
        ("flipped.tar", THREE[:1030] + b"\x01" + THREE[1031:], "damaged"),
        ("bomb.txt.xz", lzma.compress(b"a " * (40 << 20), preset=0), "inflates more than"),
        ("picture.txt", bytes(range(256)) + bytes(999), "not text"),
        ("a.zip", b"PK\x03\x04abc", "zip archive"),
        ("two-fields.jsonl", '{"a": "x", "b": "y"}\n' * 2, "--text-field"),
        ("no-header.csv", "first row\nsecond row\n", "--text-field"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[:16] else "",
)
def test_a_damaged_file_is_named(name, content, problem, tmp_path):
    with pytest.raises(UserError, match=f"{name}.*{problem}"):
        read(saved(tmp_path, name, content))


def test_nothing_is_run_unpickled_or_unpacked(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    monkeypatch.chdir(tmp_path)
    assert read(saved(tmp_path, "a.tar", tar([("0.pyd", pickle.dumps(Trap())), ("0.txt", b"safe")]))) == ["safe"]
    for name in ("pipe:touch sprung", "$(touch sprung)", "simplecache::file://a.tar", "x{1..999999999999}"):
        with pytest.raises(UserError):
            read(name)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]
