"""A task's files give the examples that they mean, or an error that names the cause."""

import json
import random
from pathlib import Path

import pytest

from maskwork.errors import UserError
from maskwork.tasks.base import Files, fingerprint_of
from maskwork.tasks.registry import TASKS, open_task
from tests.variants import varied_table, varied_text

MODELS = Path(__file__).parents[1] / "stored" / "0.1.0"


def task_of(kind, path, *overrides, model=None):
    model = model or MODELS / ("xlnet" if kind == "qa" else "t5")
    return open_task(TASKS[kind], model, overrides, str(path), Path(), inherit=True)


def load(kind, path, *overrides, targets=None):
    return task_of(kind, path, *overrides).load(Files(str(path), targets and str(targets)))


@pytest.fixture
def write(tmp_path, caplog):
    """`write(name, content)` saves bytes, a text, or a list of records as JSON Lines."""
    caplog.set_level("INFO", "maskwork")

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def labelled(labels):
    return [{"text": "a calm river", "label": label} for label in labels]


@pytest.mark.parametrize("mark", [-1, "-1.0", "-", "NA", "n/a", "", None, float("nan")])
def test_no_label_is_left_out_and_counted(mark, write, caplog):
    labels = [0, mark, 1, 2, 2]
    table = "text,label\n" + "".join(f"calm,{'' if label is None else label}\n" for label in labels)
    for path in (write("a.jsonl", labelled(labels)), write("a.csv", table)):
        caplog.clear()
        items = load("classify", path)
        assert [(item.id, item.label) for item in items] == [(1, "0"), (3, "1"), (4, "2"), (5, "2")]
        for said in (
            "1 of 5 examples, which have no label",
            "['text', 'label']",
            "3 classes: {'2': 2, '0': 1, '1': 1}",
        ):
            assert said in caplog.text


@pytest.mark.parametrize(
    ("labels", "overrides", "kept"),
    [
        ("-1 1", (), "-1 1"),
        ("-2 -1 0 1", (), "-2 -1 0 1"),
        ("+ -", (), "+ -"),
        ("none rude", (), "none rude"),
        ("-1 0 1", ["model.labels=[-1,0,1]"], "-1 0 1"),
        ("-1 0 1", ["model.labels=[0,1]"], "0 1"),
        ("EU NA", ["model.labels=[EU,NA]"], "EU NA"),
        ("0.5 1.5", ["model.labels=[0.5,1.5]"], "0.5 1.5"),
    ],
)
def test_a_mark_can_be_a_class(labels, overrides, kept, write):
    path = write("a.csv", "text,label\n" + "".join(f"calm,{label}\n" for label in labels.split()))
    assert [item.label for item in load("classify", path, *overrides)] == kept.split()


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (labelled([-1, 0, 1]), r"model\.labels=\[-1,0,1\]"),
        (labelled([-1, -1]), "No example .* has a label"),
        (labelled([1.0, 2.4, 3.0]), r"line 2: the label 2\.4 is a score"),
        (labelled([["a"], ["a", "b"]]), "line 2: .*maskwork export"),
        (labelled(["a", "b", "a;b"]), "line 3: .*maskwork export"),
        (labelled(["['a']", "['a', 'b']"]), "line 2: .*maskwork export"),
        (labelled(["O", "O B-LOC"]), "line 2: .*maskwork export"),
        (labelled(["DET ADJ NOUN", "X ADJ NOUN"]), "line 1: .*maskwork export"),
        ([{"tokens": ["to", "Rome"], "ner_tags": [0, 5]}], "list of 2.*maskwork export"),
        ([{"text": " ", "label": 0}, {"text": "", "label": 1}], "every example's input is empty"),
    ],
)
def test_labels_that_are_no_classes_are_refused(records, message, write):
    with pytest.raises(UserError, match=message):
        load("classify", write("a.jsonl", records))


def test_tables_without_a_header(write):
    cola = load("classify", write("a.tsv", "ab01\t1\t\tThe river bends.\nab01\t0\t*\tBends the river the.\n"))
    assert [(*item.texts, item.label) for item in cola] == [("The river bends.", "1"), ("Bends the river the.", "0")]
    news = write("b.csv", '"3","Rain","It fell, and fell"\n"1","Sun","It shone"\n')
    with pytest.raises(UserError, match=r"task\.target=.*1, 2, 3"):
        load("classify", news)
    items = load("classify", news, "task.input={2}. {3}", "task.target=1")
    assert [(*item.texts, item.label) for item in items] == [("Rain. It fell, and fell", "3"), ("Sun. It shone", "1")]
    pairs = load("seq2seq", write("c.tsv", "Go.\tGeh.\nRun!\tLauf!\n"), "task.input=1", "task.target=2")
    assert [(pair.source, *pair.targets) for pair in pairs] == [("Go.", "Geh."), ("Run!", "Lauf!")]


SST2_BY_HAND = ("task.prefix=sst2 sentence: ", "model.labels=[negative,positive]")


@pytest.mark.parametrize(
    ("name", "header", "overrides", "prompt", "word"),
    [
        ("grammar.tsv", "sentence", (), "calm", "1"),
        ("SST-2/dev.tsv", "sentence", (), "sst2 sentence: calm", "positive"),
        ("reviews.tsv", "sentence", SST2_BY_HAND, "sst2 sentence: calm", "positive"),
        ("pairs.tsv", "sentence1\tsentence2", (), "sentence1: calm sentence2: calm", "1"),
        ("pairs.tsv", "#1 String\t#2 String", (), "mrpc sentence1: calm sentence2: calm", "equivalent"),
    ],
)
def test_a_glue_prompt_is_for_that_task_alone(name, header, overrides, prompt, word, write):
    texts = "calm\t" * len(header.split("\t"))
    path = write(name, f"{header}\tlabel\n{texts}0\n{texts}1\n")
    items, task = load("classify", path, *overrides), task_of("classify", path, *overrides, "data.seq_len=64")
    for ready in (task.for_training(items), task.for_scoring(items)):
        row = ready.examples(items)[1](1, None)
        decode = task.saved.tokenizer.backend.decode
        assert (decode(row.inputs.ids.tolist()), decode(row.labels.tolist())) == (prompt, word)


def test_an_instruction_is_part_of_the_source_and_a_missing_target_is_no_text(write, caplog):
    records = [
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
        {"instruction": "Wait.", "input": "", "output": None},
        {"instruction": "Greet.", "input": "", "output": "Hi"},
        {"instruction": "Part.", "output": "Bye"},
    ]
    table = 'instruction,input,output\nAdd.,"1, 2",3\nWait.,,NA\nGreet.,NaN,Hi\nPart.,,Bye\n'
    for path in (write("a.json", json.dumps(records)), write("a.csv", table)):
        caplog.clear()
        pairs = [(pair.id, pair.source, *pair.targets) for pair in load("seq2seq", path)]
        assert pairs == [(1, "Add.\n\n1, 2", "3"), (3, "Greet.", "Hi"), (4, "Part.", "Bye")]
        assert "['instruction', 'input', 'output']" in caplog.text
        assert "leaving out 1 of 4 examples" in caplog.text
    assert [pair.source for pair in load("seq2seq", path, "task.input=input")] == ["1, 2"]
    assert "3 of 4 examples, whose input is empty" in caplog.text


def test_a_row_of_totals_is_no_class_and_no_unanswerable_question(write, caplog):
    items = load("classify", write("a.csv", "id,text,label\n1,calm,1\n2,wild,0\n3,mild,1\nTotal,,2\n"))
    assert [item.label for item in items] == ["1", "0", "1"]
    items = load("qa", write("b.csv", "id,context,question,answer\n1,It is red.,Which?,red\nTotal,,,\n"))
    assert [item.id for item in items] == ["1"]
    assert caplog.text.count("leaving out 1 ") == 2


def test_one_class_in_several_spellings(write):
    path = write("a.jsonl", labelled([1, "1.0", "1.000e+00", "\uff11", "café", "Cafe\u0301 "]))
    assert task_of("classify", path).head(load("classify", path))["labels"] == ("café", "1")


def test_an_unknown_encoding_is_refused(write):
    with pytest.raises(UserError, match="'klingon' is not an encoding"):
        load("classify", write("a.jsonl", labelled([0, 1])), "task.encoding=klingon")


def test_a_lone_carriage_return_shifts_no_pair(write):
    pairs = load("seq2seq", write("a.src", "one\rmore\ntwo\n"), targets=write("a.tgt", "eins\nzwei\rmehr\n"))
    assert [(pair.source, *pair.targets) for pair in pairs] == [("one\rmore", "eins"), ("two", "zwei\rmehr")]


def test_an_answer_that_is_not_in_the_passage_is_scored_but_not_trained_on(write, caplog):
    answers = (["by the sea", "by a sea"], ["inland"])
    path = write("a.jsonl", [{"context": "It is by a sea.", "question": "Where?", "answers": each} for each in answers])
    task, items = task_of("qa", path, "data.seq_len=64"), load("qa", path)
    assert [item.answers for item in items] == [(("by a sea", 6), ("by the sea", -1)), (("inland", -1),)]
    assert task.scores(items, ["by the sea", "inland"]) == {"exact_match": 100, "f1": 100}
    ready = task.for_training(items)
    assert (ready.examples(items)[0], ready.settings.no_answer) == (1, False)
    assert "2 such answers" in caplog.text
    assert "Not training on 1 questions" in caplog.text


PASSAGE = "It is the café of the town, and that’s that."
TABLES = {
    "classify": [("text", "label"), (PASSAGE, 1), ('He said "no"; she said: yes', 0), ("text", 1)],
    "seq2seq": [("source", "target"), (PASSAGE, "A café"), ('Say "no"', "no, no"), ("Two\nlines", "2")],
    "qa": [
        ("context", "question", "answer", "answer_start"),
        (PASSAGE, "What?", "café", 10),
        (PASSAGE, "Whose?", "town", 22),
    ],
}


@pytest.mark.parametrize("kind", TABLES)
def test_files_as_people_save_them_give_the_same_examples(kind, write):
    header, *rows = TABLES[kind]
    records = [dict(zip(header, row, strict=True)) for row in rows]
    clean = write("clean.jsonl", records)
    task = task_of(kind, clean)
    expected = task.load(Files(str(clean)))
    assert len(expected) == len(rows)
    for seed in range(40):
        rng = random.Random(seed)
        lines = "".join(json.dumps(record, ensure_ascii=False) + rng.choice(["\n", "\n\n"]) for record in records)
        whole = json.dumps(rng.choice([records, {"data": records}]), ensure_ascii=False, indent=rng.choice([None, 2]))
        forms = {
            "a.csv": varied_table(TABLES[kind], rng),
            "a.jsonl": varied_text(lines, rng),
            "a.json": varied_text(whole, rng),
        }
        for name, content in forms.items():
            assert fingerprint_of(task.load(Files(str(write(name, content))))) == fingerprint_of(expected), content
