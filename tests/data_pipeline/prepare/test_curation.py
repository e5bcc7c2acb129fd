import json
import random
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from maskwork.data_pipeline import chat_template
from maskwork.data_pipeline.prepare.curation import words as words_module
from maskwork.data_pipeline.prepare.curation.clusters import Clusters
from maskwork.data_pipeline.prepare.curation.words import Words
from tests.corpus import documents
from tests.data_pipeline.chat_templates import chat, chat_tokenizer
from tests.data_pipeline.prepare.support import dropped, dumped, pages, words, write


def shingles(text):
    return set(zip(*(text[shift:] for shift in range(5)), strict=False))


@pytest.mark.parametrize("chinese", [False, True])
def test_planted_copies_go_at_finewebs_rates(chinese, prepare, tmp_path):
    rng, texts, count = random.Random(0), {}, 400
    for number in range(count):
        for similarity, shared, own in ((0.5, 24, 12), (0.7, 28, 6), (0.8, 32, 4), (1, 30, 0)):
            common = words(rng, 4 + shared, chinese)
            first, second = (common + words(rng, own, chinese) for _ in "ab")
            assert len(shingles(first) & shingles(second)) / len(shingles(first) | shingles(second)) == similarity
            texts[f"first {similarity} {number}"], texts[f"copy {similarity} {number}"] = (
                (" " * (not chinese)).join(each) for each in (first, second)
            )
    counts = prepare(path := write(tmp_path / "a.jsonl", texts), "--deduplicate", "near")
    gone = dropped(tmp_path / "out")
    assert all(name.startswith("copy") for name in gone) and counts["documents"] == len(texts) - len(gone)
    assert counts["dropped"] == {"exact copy": {str(path): count}, "near copy": {str(path): len(gone) - count}}
    for similarity in (0.5, 0.7, 0.8):
        low, high = stats.binom.interval(1 - 1e-5, count, 1 - (1 - similarity**8) ** 14)
        assert low <= sum(f" {similarity} " in name for name in gone) <= high


def test_what_counts_as_a_copy(prepare, tmp_path, small):
    long = "".join(documents()[:20])
    texts = {
        "page": "In 1999, the café by the bridge sold 3.5 tons of bread.",
        "respelled": "in 2024 THE CAFE  by the bridge\nsold 7,25 tons of bread",
        "short": "Thank you!",
        "short again": "Thank you!",
        "short respelled": "thank you",
        "reordered": "You thank",
        "item 1": "Item 1",
        "item 2": "Item 2",
        "marks": "?!",
        "other marks": "...",
        "empty": "",
        "long": long,
        "long again": long,
        "long, edited": f"A heading. {long}",
    }
    path = write(tmp_path / "a.jsonl", texts)
    exact = dict.fromkeys(["short again", "long again"], "exact copy")
    near = exact | dict.fromkeys(["respelled", "short respelled", "long, edited"], "near copy")
    for kind, expected in (("exact", exact), ("near", near)):
        assert prepare(path, "--deduplicate", kind, out=tmp_path / kind)["empty_documents"] == 1
        assert {name: line["reason"] for name, line in dropped(tmp_path / kind).items()} == expected
        assert dumped(tmp_path / kind) == [text for name, text in texts.items() if text and name not in expected]


def test_texts_that_have_little_but_numbers_or_symbols_are_told_apart_by_those(prepare, tmp_path):
    rng = random.Random(0)
    rows = [",".join(str(rng.randrange(1000)) for _ in range(3)) for _ in range(300)]
    tables = ["\n".join(["year,rain,snow", *rows[start : start + 100]]) for start in (0, 100, 200)]
    short = ["C++", "C#", "a + b", "a - b", "Seen it 😀", "Seen it 😡", "ข้าว", "ข่าว", "कुल", "कूल", "かき", "がぎ"]
    copies = [tables[0].replace(",", "; ").rpartition("\n")[0], "seen it! 😀"]
    prepare(write(tmp_path / "a.jsonl", [*tables, *short, *copies]), "--deduplicate", "near")
    assert dumped(tmp_path / "out") == [*tables, *short]


@given(st.lists(st.text("aAbé́ß1٣长江の.,-\n \u200d"), max_size=5))
def test_words_are_those_of_a_regular_expression(texts):
    def plain(text):
        folded = unicodedata.normalize("NFKD", text).casefold()
        return re.findall(r"[长江]|[^\W长江]+", re.sub("[\u0301\u200d]", "", folded))

    expected, found = [plain(text) for text in texts], Words.of(texts)
    spelled = [word for text in expected for word in text]
    assert found.counts.tolist() == list(map(len, expected))
    assert found.is_number.tolist() == [word.isdigit() for word in spelled]
    assert len(set(zip(spelled, found.hashes.tolist(), strict=True))) == len(set(spelled)) == len(set(found.hashes))


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=40), st.integers(1, 9))
def test_the_first_of_each_connected_cluster_stays(tmp_path_factory, pairs, at_once):
    links = np.array([(max(pair), min(pair), 0) for pair in pairs], np.int64).reshape(-1, 3)
    clusters = Clusters(30, tmp_path_factory.mktemp("clusters"))
    for start in range(0, len(links), at_once):
        clusters.join(links[start : start + at_once])
    graph = sparse.coo_array((np.ones(len(links)), (links[:, 0], links[:, 1])), (31, 31))
    _, firsts = np.unique(sparse.csgraph.connected_components(graph, directed=False)[1], return_index=True)
    assert np.flatnonzero(clusters.verdicts(0, 31) == 0).tolist() == sorted(firsts)


TASKS = {
    "task.txt": lambda text: f"A title\n\n{' '.join(text)}.\n",
    "task.tsv": lambda text: f"sentence\tlabel\n{' '.join(text)}\t1\n",
    "headless.csv": lambda text: f"{' '.join(text)},yes\nshort,no\n",
    "across.jsonl": lambda text: json.dumps(
        {"question": " ".join(text[:8]), "id": "7", "choices": {"text": ["no", " ".join(text[8:])]}}
    ),
    "squad.json": lambda text: json.dumps({"data": [{"paragraphs": [{"context": " ".join(text), "qas": []}]}]}),
}


@pytest.mark.parametrize("chinese", [False, True])
def test_overlaps_of_12_words_go_and_of_11_stay(chinese, prepare, tmp_path):
    rng, texts, flags, space = random.Random(1), dict(enumerate(documents())), [], " " * (not chinese)
    for name, content in TASKS.items():
        task = words(rng, 16, chinese)
        (tmp_path / name).write_text(content(task))
        flags += ["--decontaminate", tmp_path / name]
        for length in (11, 12):
            overlap = space.join(task[2:6]).upper() + ", \n" + space.join(task[6 : 2 + length])
            texts[f"{name} {length}"] = space.join([*words(rng, 30, chinese), overlap, *words(rng, 30, chinese)])
    counts = prepare(path := write(tmp_path / "a.jsonl", texts), *flags)
    assert counts["dropped"] == {"contaminated": {str(path): len(TASKS)}}
    assert {name: Path(line["benchmark"]).name for name, line in dropped(tmp_path / "out").items()} == {
        f"{name} 12": name for name in TASKS
    }


def test_an_overlap_is_found_wherever_a_long_document_is_cut(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(words_module, "_BATCH_CHARACTERS", 1)
    (task,), (filler,) = pages(1, seed=1, length=12), pages(1, length=1500)
    (tmp_path / "task.txt").write_text(task)
    texts = [f"{filler[:at]} {task} {filler[at:]}" for at in range(8100, 8200, 10)]
    prepare(write(tmp_path / "a.jsonl", [*texts, filler]), "--decontaminate", tmp_path / "task.txt")
    assert dumped(tmp_path / "out") == [filler]


def test_a_dropped_document_takes_no_clean_copy_with_it(prepare, tmp_path):
    (task,), (page,) = pages(1, seed=1, length=12), pages(1, length=2000)
    (tmp_path / "task.txt").write_text(task)
    path = write(tmp_path / "a.jsonl", [f"{page} {task}", page])
    prepare(path, "--decontaminate", tmp_path / "task.txt", "--deduplicate", "near")
    assert dumped(tmp_path / "out") == [page]


def test_the_example_drops_what_datatrove_alone_does(prepare, tmp_path, monkeypatch):
    data = pytest.importorskip("datatrove.data")
    from examples.quality_filter import QUALITY

    monkeypatch.chdir(Path(__file__).parents[3] / "examples")
    texts = [*documents(), "Buy now!", "# " * 80]
    counts = prepare(write(tmp_path / "a.jsonl", texts), "--filter", "quality_filter:QUALITY")
    expected = [each.text for each in QUALITY.run(data.Document(text, "") for text in texts)]
    assert dumped(tmp_path / "out") == expected and "filtered: gopher_short_doc" in counts["dropped"]


def test_a_filter_may_change_the_text_before_copies_are_looked_for(prepare, tmp_path, monkeypatch):
    pytest.importorskip("datatrove")
    monkeypatch.chdir(tmp_path)
    Path("without_menus.py").write_text(
        "from datatrove.pipeline.filters import LambdaFilter\n"
        "def strip(page):\n    page.text = page.text.removeprefix('Home | About ')\n    return True\n"
        "STRIP = LambdaFilter(strip)\n"
    )
    path = write(tmp_path / "a.jsonl", ["Home | About One.", "One.", "Two."])
    prepare(path, "--filter", "without_menus:STRIP", "--deduplicate", "exact")
    assert dumped(tmp_path / "out") == ["One.", "Two."] and list(dropped(tmp_path / "out")) == ["a1"]


def test_mistakes_are_named_and_the_next_try_works(cli, corpus, tmp_path):
    path = write(tmp_path / "a.jsonl", pages(2))
    (tmp_path / "short.txt").write_text("Too few words.")
    command = ("data", "prepare", path, "--out", tmp_path / "out", "--tokenizer", corpus)
    for flags, message in (
        (("--append",), "no corpus to append to"),
        (("--decontaminate", tmp_path / "missing"), "does not exist"),
        (("--decontaminate", tmp_path / "short.txt"), "no text of 12 words"),
        (("--decontaminate", path), "that is not dropped: contaminated (2)"),
        (("--filter", "json:loads"), "datatrove"),
        (("--shard", "2/2"), "counts from 0"),
        (("--workers", "2"), "Add --executor"),
    ):
        assert (ended := cli(*command, *flags)).status == 2 and message in ended.err
    assert cli(*command).status == 0


def write_chats(path, questions):
    path.write_text("".join(json.dumps({"messages": chat(text, "Yes.")}) + "\n" for text in questions))
    return path


def test_copies_of_chats_are_found_by_another_process(prepare, tmp_path, monkeypatch):
    """Each process writes the template's tokens under aliases of its own."""
    chat_tokenizer().save_pretrained(tokenizer := tmp_path / "tokenizer")
    questions = pages(12, length=4)
    prepare(write_chats(tmp_path / "a.jsonl", questions[:8]), "--deduplicate", "near", tokenizer=tokenizer)
    monkeypatch.setattr(chat_template, "_NONCE", "0123456789ab")
    more = write_chats(tmp_path / "b.jsonl", [*map(str.upper, questions[:3]), *questions[4:]])
    counts = prepare(more, "--deduplicate", "near", "--append", tokenizer=None)
    assert counts["dropped"] == {"exact copy": {str(more): 4}, "near copy": {str(more): 3}}
    assert counts["documents"] == 12


def test_a_filter_sees_a_chat_as_transformers_writes_it(prepare, tmp_path, monkeypatch):
    pytest.importorskip("datatrove")
    monkeypatch.chdir(tmp_path)
    chat_tokenizer().save_pretrained("tokenizer")
    wanted = chat_tokenizer().apply_chat_template(chat("Two?", "Yes."), tokenize=False)
    Path("one_chat.py").write_text(
        f"from datatrove.pipeline.filters import LambdaFilter\nKEEP = LambdaFilter(lambda c: c.text == {wanted!r})\n"
    )
    prepare(write_chats(tmp_path / "a.jsonl", ["One?", "Two?"]), "--filter", "one_chat:KEEP", tokenizer="tokenizer")
    assert dumped(tmp_path / "out") == [wanted]
