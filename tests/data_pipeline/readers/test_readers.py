"""Files as people save them give the documents of a clean file, or an error that names the place."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import random
import re
import tarfile
from xml.sax.saxutils import escape

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from warcio.warcwriter import WARCWriter

from maskwork.data_pipeline.readers import (
    ReadOptions,
    documents,
    find_inputs,
    json_records,
    read_lines,
    read_pieces,
    read_records,
    streams,
)
from maskwork.errors import UserError
from tests.variants import varied_table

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


def arrow(new=pyarrow.ipc.new_stream, texts=TEXTS):
    out, rows = io.BytesIO(), pyarrow.table({"url": texts[::-1], "text": texts})
    with new(out, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=3)
    return out.getvalue()


def wet(compressed=False, kind="conversion"):
    out = io.BytesIO()
    writer = WARCWriter(out, gzip=compressed)
    writer.write_record(writer.create_warcinfo_record("a.wet", {"software": "a crawler"}))
    for text in TEXTS:
        writer.write_record(writer.create_warc_record("urn:page", kind, payload=io.BytesIO(text.encode())))
    return out.getvalue()


def wiki(texts=TEXTS):
    return "".join(
        f'<doc id="{n}" url="?id={n}" title="T">\n{escape(text)}\n\n</doc>\n' for n, text in enumerate(texts)
    )


FORMS = {
    "stream.arrow": arrow(),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "a.warc.wet": wet(),
    "a.warc.wet.gz": wet(compressed=True),
    "wiki_00": wiki(),
    "wiki_01.bz2": bz2.compress(wiki().encode()),
    "a.parquet.gz": gzip.compress(parquet()),
    "gzip-without-a-suffix": gzip.compress(JSONL.encode()),
    "already-unpacked.jsonl.gz": JSONL,
    "parallel.jsonl.zst": b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0" + zstandard.compress(JSONL.encode()),
    "nan.json": json.dumps([{"score": float("nan"), "text": text} for text in TEXTS]),
    "in-a-row.json": "".join(json.dumps({"text": text}, indent=1) for text in TEXTS),
    "list.jsonl": json.dumps([{"text": text} for text in TEXTS], indent=1),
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
    "pandas.json": json.dumps({"source": dict.fromkeys(range(len(TEXTS)), "web"), "text": dict(enumerate(TEXTS))}),
    "pandas-split.json": json.dumps({"columns": ["source", "text"], "data": [["web", text] for text in TEXTS]}),
    "a.csv": table(","),
    "semicolons.csv": table(";", ("ID", " TEXT ")),
    "all-quoted.tsv": table("\t", quoting=csv.QUOTE_ALL).encode("utf-16"),
    "title.csv": "Exported texts, 2024\r\n,\r\n" + table(",") + ",\r\n\r\n",
    "pandas-title.tsv": "Our texts, May\n" + table("\t", ("", "text")),
    "key-and-value.csv": "Author,Me\n" + table(","),
    "one-column-title.csv": "Export\ntext\n" + "".join(f"{line[2:]}\n" for line in table(",").split("\r\n")[1:-1]),
    "comments.csv": "# by,us\n# in,May\n" + table(","),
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
def test_legacy_encodings_are_detected_and_reported(text, encoding, tmp_path, cli):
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
        ("今日はとても良い天気ですね。" * 9, "iso-2022-jp"),
        ("中文", "gbk"),
    ],
    ids=lambda value: value[:9],
)
def test_an_encoding_is_found_or_named_and_leaves_unicode_alone(text, encoding, tmp_path, caplog):
    saved(tmp_path, "old.txt", text.encode(encoding))
    saved(tmp_path, "unicode.txt", text)
    assert read(tmp_path, encoding=encoding) == [text, text]
    assert "--encoding" not in caplog.text
    assert read(tmp_path) == [text, text]
    assert "old.txt as " in caplog.text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_in_other_scripts(encoding, tmp_path):
    russian = "Привет, это длинный русский текст.\n" * 9
    assert read(saved(tmp_path, "a.txt", russian.encode(encoding))) == [russian]
    assert read(saved(tmp_path, "a.txt", CHINESE.encode(encoding)), encoding=encoding) == [CHINESE]
    with pytest.raises(UserError, match="--encoding utf-16"):
        read(tmp_path)


def test_the_first_accent_may_come_after_any_amount_of_ascii(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK", 1000)
    text = "\x1b[31mred\x1b[0m\n" + "plain words\n" * 999 + CHINESE
    for encoding in ("utf-8", "gbk"):
        assert read(saved(tmp_path, "a.txt", text.encode(encoding))) == [text]


def test_a_stray_byte_does_not_garble_the_rest_of_utf8(tmp_path):
    line, bad = "It’s the café of the town.", []
    early = saved(tmp_path, "early.txt", f"{line}\n".encode() * 2 + b"\x92\n")
    with pytest.raises(UserError, match=r"early\.txt mixes UTF-8.*--encoding utf-8"):
        read(early)
    late = saved(tmp_path, "late.txt", f"{line}\n".encode() * 999 + b"\x92\nend")
    assert read(late, on_bad=bad.append) == [f"{line}\n" * 999 + "end"]
    assert read(early, on_bad=bad.append, encoding="utf-8", documents="line") == [line, line]
    assert [str(error).partition(": ")[0] for error in bad] == [f"{late}, line 1000", f"{early}, line 3"]


BAD = {
    "a.jsonl": ('{"text": "one"}\n{"text": \n{"text": "two"}\n', 2, "not valid JSON"),
    "null.jsonl": ('{"text": "one"}\n\n{"text": null}\n{"text": "two"}\n', 3, "null"),
    "field.jsonl": ('{"text": "one"}\n{"txet": "x"}\n{"text": "two"}\n', 2, "no field 'text'"),
    "surrogate.jsonl": ('{"text": "one"}\n{"text": "\\ud800"}\n{"text": "two"}\n', 2, "not valid"),
    "deep.jsonl": ('{"text": "one"}\n' + "[" * 100_000 + '\n{"text": "two"}\n', 2, "nested more than"),
    "a.csv": ("id,text\n1,one\n2,x,y\n3,two\n", 3, "3 cells"),
    "nan.jsonl": ('{"text": "one"}\n{"text": NaN}\n{"text": "two"}\n', 2, "null"),
    "bytes.csv": (f"id,text,é,è\n1,one,{'à' * 9000},\n".encode() + b"2,\xff,,\n3,two,,\n", 3, "not valid"),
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
        ("cut.arrow", arrow()[:-60], "not readable Parquet or Arrow"),
        ("cut.wet", wet()[:-9], "cut short"),
        ("pages.warc", wet(kind="response"), "WET files"),
        ("cut.wiki", wiki()[:-8], "cut short"),
        ("lfs.jsonl.zst", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n", "Git LFS"),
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


def test_an_object_with_text_of_its_own_is_a_record(tmp_path):
    saved(tmp_path, "a.json", '{"text": "one", "items": []}')
    saved(tmp_path, "b.json", '{"text": "two", "results": [{"text": "a remark"}]}')
    saved(tmp_path, "c.json", '{"text": "three"}')
    assert read(tmp_path) == read(tmp_path, text_field="text") == ["one", "two", "three"]
    assert read(tmp_path / "b.json", text_field="results.text") == ["a remark"]


def test_a_list_too_large_to_hold_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_RECORD", 200)
    monkeypatch.setattr(json_records, "CHUNK", 16)
    records = [{"text": text, "score": 0.5} for text in TEXTS * 9]
    assert read(saved(tmp_path, "a.json", json.dumps(records))) == TEXTS * 9
    for content, problem in (
        (json.dumps(records)[:-1], "cut short"),
        (json.dumps({"data": records}), "over 200 bytes"),
        (json.dumps([{"text": "long " * 99}]), "over 200 bytes"),
    ):
        with pytest.raises(UserError, match=problem):
            read(saved(tmp_path, "a.json", content))


@pytest.mark.parametrize(
    "rows", ["id,remark,kind\n1,good,video\n2,hello,text\n3,bad,video\n", "1,good,text\n2,bad,text\n"]
)
def test_a_cell_that_says_text_is_no_header(rows, tmp_path):
    with pytest.raises(UserError, match="--text-field"):
        read(saved(tmp_path, "a.csv", rows))
    assert read(tmp_path, text_field="2") == [row.split(",")[1] for row in rows.split() if row[0].isdigit()]


def test_no_row_of_words_is_dropped_for_a_later_one_that_says_text(tmp_path):
    path = saved(tmp_path, "a.csv", "remark,kind\ngood,video\nhello,text\nbad,video\n")
    with pytest.raises(UserError, match=r"--text-field.*remark"):
        read(path)
    assert read(path, text_field="remark") == ["good", "hello", "bad"]


def test_columns_by_number(tmp_path):
    headless = saved(tmp_path, "a.csv", table(",").partition("\n")[2])
    for path in (headless, saved(tmp_path, "b.csv", table(",", ("n", "words"))), saved(tmp_path, "c.arrow", arrow())):
        assert read(path, text_field="2") == TEXTS
    assert read(headless, text_field="{1}: {2}") == [f"{n}: {text}" for n, text in enumerate(TEXTS)]
    assert read(saved(tmp_path, "d.csv", "first row\nsecond row\n"), text_field="1") == ["first row", "second row"]


def test_nothing_separates_in_a_single_column(tmp_path):
    texts = ["a\ttab", "a, comma", "plain", "a\ttab again"]
    assert read(saved(tmp_path, "a.csv", 'text\na\ttab\n"a, comma"\nplain\na\ttab again\n')) == texts


def test_an_instruction_stays_with_its_answer(tmp_path):
    records = [
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
        {"instruction": "Greet.", "input": "", "output": "Hi"},
    ]
    assert read(saved(tmp_path, "a.json", json.dumps(records))) == ["Add.\n\n1, 2\n\n3", "Greet.\n\nHi"]


def test_the_built_in_text_can_be_named_as_any_input(model_cache):
    assert any(text.startswith("Class definitions") for text in read("builtin:python-reference"))


def test_a_first_record_without_its_text_does_not_choose_the_field(tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"date": "2024-01-13"}\n{"date": "2024-01-14", "text": "A river."}\n')
    with pytest.raises(UserError, match="line 1: there is no field 'text'"):
        read(path)
    assert read(path, on_bad=lambda bad: None) == ["A river."]


@pytest.mark.parametrize("line_end", ["\r", " \r\n"])
def test_articles_may_have_any_line_end(line_end, tmp_path):
    text = line_end.join(['<doc id="1">', "A river.", "</doc>", ""]) * 2
    assert [each.strip() for each in read(saved(tmp_path, "wiki_00", text))] == ["A river."] * 2


def test_lines_that_are_lists_of_messages_are_conversations(tmp_path):
    assert read(saved(tmp_path, "a.jsonl", f"{json.dumps(CHAT)}\n" * 2)) == ["user: Add 1, 2.\n\nassistant: 3"] * 2


CHAT = [{"role": "user", "content": "Add 1, 2."}, {"role": "assistant", "content": "3"}]
SHARE_GPT = [{"from": message["role"], "value": message["content"]} for message in CHAT]
CHATS = {
    "a.jsonl": (json.dumps({"prompt": "Add", "messages": CHAT}) + "\n") * 2,
    "indented.json": json.dumps({"messages": CHAT}, indent=1) * 2,
    "share-gpt.json": json.dumps({"data": [{"id": "a", "conversations": SHARE_GPT}] * 2}),
    "a.tar": tar([(f"{n}.json", json.dumps({"messages": CHAT}).encode()) for n in range(2)]),
}


@pytest.mark.parametrize("name", CHATS)
def test_a_conversation_is_one_document(name, tmp_path, caplog):
    caplog.set_level("INFO", "maskwork")
    assert read(saved(tmp_path, name, CHATS[name])) == ["user: Add 1, 2.\n\nassistant: 3"] * 2
    assert caplog.text.count("is one document") == 1 and ".role" not in caplog.text


def test_other_ways_to_read_messages_are_said(tmp_path, caplog):
    caplog.set_level("INFO", "maskwork")
    contents, path = ["Add 1, 2.", "3"], saved(tmp_path, "a.jsonl", json.dumps({"messages": CHAT}))
    assert read(path, text_field="messages.content") == contents and "each of the 2 values" in caplog.text
    assert read(path, text_field="content") == contents and "one message of a chat" in caplog.text
    assert read(saved(tmp_path, "a.jsonl", json.dumps({"text": "ready", "messages": CHAT}))) == ["ready"]
    jobs = [{"role": "cook", "content": content} for content in contents]
    assert read(saved(tmp_path, "a.jsonl", json.dumps({"jobs": jobs}))) == contents

    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    parts = {"role": "user", "content": [{"type": "text", "text": "See"}, {"type": "image"}]}
    path = saved(tmp_path, "a.jsonl", json.dumps({"chosen": [parts, call], "rejected": [*CHAT, "stray"]}))
    assert read(path, text_field="chosen") == ["user: See"] and "Only text is read" in caplog.text
    with pytest.raises(UserError, match="--text-field"):
        read(path)
    with pytest.raises(UserError, match="no `role`"):
        read(path, text_field="rejected")


def test_the_log_says_what_was_read_and_a_missing_value_is_no_text(tmp_path, cli):
    path = saved(tmp_path, "a.csv", "Export\ntitle,body\nA,one\nB,NA\nC,\nD,#N/A\nE,two\n")
    result = cli("data", "prepare", path, "--out", tmp_path / "out", "--vocab-size", 400)
    for said in ("'Export' for a title", "as table", "from ['body'], and not ['title']", "3 documents without text"):
        assert result.err.count(said) == 1, said
    assert cli("data", "dump", tmp_path / "out").out == '{"text": "one"}\n{"text": "two"}\n'


def test_files_about_a_data_set_are_left_out(tmp_path, caplog):
    caplog.set_level("INFO", "maskwork")
    (tmp_path / "train").mkdir()
    saved(tmp_path / "train", "data-00000-of-00001.arrow", arrow())
    about = ("README.md", "train/state.json", "train/dataset_info.json", f"train/cache-{'0' * 16}.arrow")
    for name in about:
        saved(tmp_path, name, "{}")
    assert read(tmp_path) == TEXTS
    assert [name for name in about if name not in caplog.text] == []
    assert read(tmp_path / "README.md") == ["{}"]
    saved(tmp_path, "dataset_dict.json", '{"splits": ["train", "test"]}')
    with pytest.raises(UserError, match="splits of a data set"):
        read(tmp_path)


def test_the_subfolders_of_a_url_are_sifted_as_those_on_a_disk(tmp_path):
    data = ["a-b.txt", "a/b.txt", "a/code/README.md", "set/rows.txt"]
    for name in (*data, "a/.b.txt.crc", "a/_SUCCESS", "__MACOSX/a.txt", "set/state.json", "set/dataset_info.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        saved(tmp_path, name, name)
    assert read(f"file://{tmp_path}") == sorted(read(tmp_path)) == data
    assert read(f"file://{tmp_path}/a/_SUCCESS") == read(f"file://{tmp_path}/*/_S*") == ["a/_SUCCESS"]


@pytest.mark.parametrize("name", ["**.txt", "long" * 99], ids=["pattern", "too long"])
def test_a_name_that_cannot_be_looked_up_is_refused(name, tmp_path):
    with pytest.raises(UserError, match=re.escape(name[:8])):
        read(tmp_path / name)


def test_links_are_followed_once_and_names_are_taken_literally(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("in [1]", "elsewhere"):
        (tmp_path / folder).mkdir()
        saved(tmp_path / folder, "{a}.txt", folder)
    (tmp_path / "in [1]" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "in [1]")
    assert [file.name for file in find_inputs(["in [1]", "elsewhere"])] == ["in [1]/link/{a}.txt", "in [1]/{a}.txt"]
    assert read("**/else*/*.txt") == read("elsewhere/{a}.txt") == ["elsewhere"]
    (tmp_path / "elsewhere" / "broken").symlink_to("nothing")
    with pytest.raises(UserError, match="broken"):
        read("elsewhere")


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("a\rb\nc\n", ["a\rb", "c"]),
        ("a\r\n\r\nc", ["a", "", "c"]),
        ("a\rb\r", ["a", "b"]),
        ("a\u2028b\n", ["a\u2028b"]),
    ],
)
def test_lines_are_counted_as_wc_counts_them(content, lines, tmp_path):
    assert [line.values for line in read_lines(saved(tmp_path, "a.txt", content))] == lines


@pytest.mark.parametrize("seed", range(60))
def test_a_table_as_people_save_it_gives_the_same_documents(seed, tmp_path):
    texts = ["It is the café of the town, and that’s that.", 'He said "no"; she said: yes', "A naïve | plain view"]
    rows = [("id", "text", "kind"), *((number, text, "text") for number, text in enumerate(texts))]
    assert read(saved(tmp_path, "a.csv", varied_table(rows, random.Random(seed)))) == texts


@pytest.mark.parametrize(
    ("above", "separator"), [("\ufeffsep=;\r\n", ";"), ('"sep=,"\n', ","), ("sep=^\n", "^"), ("My reviews\n", ";")]
)
def test_cells_of_several_lines_do_not_hide_the_header(above, separator, tmp_path, caplog):
    texts = [f'Line one, of {n}\nline "two"' for n in range(40)]
    assert read(saved(tmp_path, "a.csv", above + table(separator, texts=texts))) == texts
    assert ("for a title" in caplog.text) == ("sep=" not in above)


def test_a_table_without_a_header_may_begin_with_a_cell_of_several_lines(tmp_path):
    path = saved(tmp_path, "a.csv", '"one\ntwo",1\nthree,0\nfour,1\n')
    assert read(path, text_field="1") == ["one\ntwo", "three", "four"]


@pytest.mark.parametrize("first", [{}, {"story": None}])
def test_text_in_a_field_that_comes_later_is_named(first, tmp_path, caplog):
    rows = [{"text": "one", "title": "A"} | first, {"text": "two", "title": "B"}, *[{"text": "", "story": "3"}] * 2]
    assert read(saved(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)))) == ["one", "two", "", ""]
    assert caplog.text.count("is not read") == 1 and "line 3: there is text in ['story']" in caplog.text


def test_a_file_for_each_example_is_not_taken_for_a_table(tmp_path):
    saved(tmp_path, "0_9.txt", "A fine film, and a long one.")
    with pytest.raises(UserError, match="a folder for each class"):
        list(read_records(tmp_path, ReadOptions(), ["text", "label"]))


def test_a_file_at_a_url_that_changes_and_keeps_its_size_is_another_file(tmp_path):
    def found(text, written_at):
        (path := tmp_path / "a.txt").write_text(text)
        os.utime(path, (written_at, written_at))
        return find_inputs([path.as_uri()])

    assert found("one", 100) == found("one", 100) != found("two", 200)
