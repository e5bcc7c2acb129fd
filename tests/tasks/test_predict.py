"""`predict` needs no labels, and gives the answers and probabilities of transformers."""

import json

import pytest
import torch
import transformers

import maskwork
from maskwork.tasks.base import Files
from tests.checkpoint.published import publish
from tests.tasks.test_files import task_of

TEXTS = ["the ship sails, slowly", "a river", "", "the crew sails north"]


def predict(cli, *arguments):
    ended = cli("predict", *arguments)
    assert ended.status == 0, ended.err
    return [json.loads(line) for line in ended.out.splitlines()]


def opened(auto, folder):
    return auto.from_pretrained(folder).requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def test_classes_with_their_probabilities_from_any_file(cli, tmp_path):
    folder = publish(tmp_path / "model", "Bert", "ForSequenceClassification", id2label=dict(enumerate("xyz")))
    model, tokenizer = opened(transformers.AutoModelForSequenceClassification, folder)
    expected = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(1)
    files = {
        "a.txt": "\n".join(TEXTS),
        "test.tsv": "index\tsentence\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(TEXTS)),
        "a.jsonl": "".join(json.dumps({"text": text, "label": -1}) + "\n" for text in TEXTS),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        lines = predict(cli, "classify", folder, "--data", tmp_path / name)
        assert [(line["id"], line["prediction"]) for line in lines] == [
            (number, "xyz"[best]) for number, best in enumerate(expected.argmax(1), start=1)
        ]
        got = torch.tensor([[line["probabilities"][label] for label in "xyz"] for line in lines])
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    command = ("classify", folder, "--data", tmp_path / "a.jsonl")
    assert predict(cli, *command, "--json") == [{"predictions": lines}]
    assert cli("predict", *command, "--out", tmp_path / "out.jsonl").status == 0
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == lines
    assert "--out would overwrite" in cli("predict", *command, "--out", tmp_path / "a.jsonl").err
    assert "does not predict a score" in cli("predict", "regress", *command[1:]).err
    bare = publish(tmp_path / "bare", "Bert", "ForMaskedLM")
    assert "has no classes" in cli("predict", "classify", bare, *command[2:]).err


def test_a_span_with_its_place_and_probability(cli, tmp_path):
    folder, context = publish(tmp_path / "model", "Bert", "ForQuestionAnswering"), "the crew sails a ship north"
    (tmp_path / "a.csv").write_text(f"id,question,context\nq1,a river?,{context}\n")
    (line,) = predict(cli, "qa", folder, "--data", tmp_path / "a.csv")
    model, tokenizer = opened(transformers.AutoModelForQuestionAnswering, folder)
    row = tokenizer("a river?", context, return_tensors="pt")
    starts, ends = (logits[0].softmax(0) for logits in model(**row)[:2])
    places = [place for place, side in enumerate(row.sequence_ids()) if side == 1]
    probability, first, last = max((float(starts[a] * ends[b]), a, b) for a in places for b in places if a <= b)
    start, end = row.token_to_chars(first).start, row.token_to_chars(last).end
    expected = {"id": "q1", "prediction": context[start:end], "answer_start": start, "probability": probability}
    assert line == pytest.approx(expected, abs=1e-4)


def test_texts_are_written_for_lines_and_for_records(cli, tmp_path):
    folder = publish(tmp_path / "model", "T5", "ForConditionalGeneration")
    expected = [text.strip() for text in maskwork.load(folder).generate(TEXTS, max_new_tokens=3)]
    (tmp_path / "test.en").write_text("\n".join(TEXTS) + "\n")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"source": text}) + "\n" for text in TEXTS))
    for name in ("test.en", "a.jsonl"):
        lines = predict(cli, "seq2seq", folder, "--data", tmp_path / name, "task.decoding.max_new_tokens=3")
        assert [line["prediction"] for line in lines] == expected


def test_cola_has_matthews_correlation(tmp_path):
    path = tmp_path / "dev.tsv"
    path.write_text("".join(f"gj04\t{label}\t{'*' * (1 - label)}\tA ship sails.\n" for label in (1, 1, 1, 0, 0)))
    task = task_of("classify", path)
    items = task.load(Files(str(path)))
    # Two true and one false of the positives, and one of each of the negatives.
    assert task.for_training(items).scores(items, list("11010"))["matthews"] == pytest.approx(100 * (2 - 1) / 6)


@pytest.mark.parametrize(
    ("header", "texts"),
    [
        ("id qid1 qid2 question1 question2 is_duplicate", ("question1", "question2")),
        ("index sentence1 sentence2 label", ("sentence1", "sentence2")),
        (
            "index genre sentence1_parse sentence2_parse sentence1 sentence2 label1 gold_label",
            ("sentence1", "sentence2"),
        ),
    ],
    ids=["QQP", "RTE and WNLI", "MNLI"],
)
def test_the_rest_of_glue_is_read_with_labels_and_without(header, texts, tmp_path):
    *names, target = header.split()
    rows = [[*names, target], *([*(f'a "{name}' for name in names), label] for label in "01")]
    for name, width in (("dev.tsv", None), ("test.tsv", -1)):
        (tmp_path / name).write_text("".join("\t".join(row[:width]) + "\n" for row in rows))
    task, expected = task_of("classify", tmp_path / "dev.tsv"), tuple(f'a "{name}' for name in texts)
    items = task.load(Files(str(tmp_path / "dev.tsv")))
    assert [(item.texts, item.label) for item in items] == [(expected, "0"), (expected, "1")]
    assert [item.texts for item in task.read_inputs(str(tmp_path / "test.tsv"))] == [expected] * 2
