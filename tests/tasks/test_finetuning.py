import csv
import json
import random

import pytest
import torch
import transformers

from maskwork.data_pipeline.readers import ReadOptions
from maskwork.runs.directory import CheckpointDir
from maskwork.tasks.scores import answer_scores, class_f1
from maskwork.tasks.squad import read_questions
from tests.corpus import FAMILIES
from tests.ranks import assert_same_run, history, launch
from tests.tasks.support import COLOURS, finetune, labelled, predictions, questions, result_of


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_learns_to_classify_and_its_export_agrees(family, trained, tmp_path, cli):
    pairs = family in ("xlnet", "bert", "elmo")
    train = labelled(tmp_path / "train.csv", 200, pairs)
    valid = labelled(tmp_path / "valid.csv", 30, pairs)
    result = finetune(
        "classify",
        trained(family),
        train,
        valid,
        tmp_path / "run",
        "train.steps=70",
        "--predictions",
        tmp_path / "said.jsonl",
    )
    assert result["first_scores"]["accuracy"] < 90 and result["best_scores"]["accuracy"] == 100
    assert (
        result["best_step"] in CheckpointDir(tmp_path / "run").steps()
        and cli("export", tmp_path / "run", "--out", tmp_path / "export").status == 0
    )
    assert result_of("evaluate", "classify", tmp_path / "export", "--data", valid)["accuracy"] == 100
    if family not in ("t5", "elmo"):
        *texts, _ = zip(*list(csv.reader(valid.open()))[1:], strict=True)
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path / "export", output_loading_info=True
        )
        logits = model(
            **transformers.AutoTokenizer.from_pretrained(tmp_path / "export")(
                *map(list, texts), padding=True, return_tensors="pt"
            )
        ).logits
        assert not any(report.values()) and [
            model.config.id2label[index] for index in logits.argmax(1).tolist()
        ] == predictions(tmp_path / "said.jsonl")


def test_fine_tuning_is_the_same_on_any_layout_and_resumes(trained, tmp_path):
    files = (labelled(tmp_path / "train.csv", 50), labelled(tmp_path / "valid.csv", 9))
    settings = ("model.dropout=0.1", "task.epochs=2", "optimizer.eps=1e-4")
    # In one micro-batch the rows keep their order. The other runs sort theirs by length.
    whole = finetune("classify", trained("xlnet"), *files, tmp_path / "whole", *settings, "batch.micro_size=16")
    finetune(
        "classify",
        trained("xlnet"),
        *files,
        tmp_path / "parts",
        *settings,
        "train.stop_at=3",
        "parallel.zero=2",
        "batch.micro_size=2",
        ranks=2,
    )
    parts = finetune(
        "classify",
        trained("xlnet"),
        *files,
        tmp_path / "parts",
        *settings,
        "parallel.tensor=2",
        "parallel.sequence=true",
        "batch.micro_size=4",
        ranks=4,
    )
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert whole["step"] == 7 and parts["last_scores"] == whole["last_scores"]


@pytest.mark.parametrize(
    ("task", "family", "ranks", "layout"),
    [
        ("classify", "bert", 2, "parallel.pipeline=2"),
        ("seq2seq", "t5", 2, "parallel.zero=3"),
        pytest.param("classify", "t5", 4, "parallel.pipeline=2 parallel.tensor=2", marks=pytest.mark.slow),
        pytest.param("qa", "xlnet", 2, "parallel.zero=3", marks=pytest.mark.slow),
        pytest.param("qa", "bert", 4, "parallel.pipeline=2", marks=pytest.mark.slow),
        pytest.param("seq2seq", "unilm", 2, "parallel.pipeline=2", marks=pytest.mark.slow),
        pytest.param("seq2seq", "t5", 4, "parallel.tensor=2", marks=pytest.mark.slow),
    ],
)
def test_scores_on_a_layout_are_those_of_one_process(task, family, ranks, layout, trained, tmp_path):
    settings = ["train.steps=12", "train.valid_every=6", "optimizer.eps=1e-4", "task.rows=3"]
    if task == "classify":
        examples = labelled(tmp_path / "a.csv", 19)
    elif task == "qa":
        examples, settings = questions(tmp_path / "a.json", 9), [*settings, "data.seq_len=32"]
    else:
        examples = tmp_path / "a.csv"
        examples.write_text(
            "source,target\n" + "".join(f"{'a ' * n}{x},the {x} the the\n" for n, x in enumerate(COLOURS * 2))
        )
        settings += ["task.decoding.max_new_tokens=6", "task.decoding.beams=2", "optimizer.lr=1e-2"]
    files = (task, trained(family), examples, examples)
    one = finetune(*files, tmp_path / "one", *settings)
    many = finetune(*files, tmp_path / "many", *settings, *layout.split(), ranks=ranks)
    assert_same_run(tmp_path / "many", tmp_path / "one")
    assert any(one["last_scores"].values())
    for when in ("first_scores", "best_scores", "last_scores"):
        assert many[when] == pytest.approx(one[when])


@pytest.mark.parametrize(("family", "head"), [("xlnet", "qa"), ("xlnet", "qa_conditional"), ("unilm", "qa")])
def test_answers_are_found_across_windows_and_the_export_agrees(family, head, trained, tmp_path, cli):
    train = questions(tmp_path / "train.json", 200, True)
    valid = questions(tmp_path / "valid.json", 24, True)
    export = tmp_path / "export"
    result = finetune(
        "qa",
        trained(family),
        train,
        valid,
        tmp_path / "run",
        "train.steps=120",
        "data.seq_len=32",
        f"model.head={head}",
    )
    assert result["first_scores"]["f1"] < 40 and result["best_scores"]["exact_match"] > 90
    cli("export", tmp_path / "run", "--out", export)
    answerable = questions(tmp_path / "answerable.json", 12)
    whole = "data.seq_len=384"  # Below, transformers reads each passage in one row.
    launch("evaluate", "qa", export, "--data", answerable, whole, "--predictions", tmp_path / "said.jsonl").ok()
    loader = transformers.AutoModelForQuestionAnswering if head == "qa" else transformers.XLNetForQuestionAnswering
    model, report = loader.from_pretrained(export, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    theirs = []
    for question in read_questions(str(answerable), ReadOptions()):
        inputs = tokenizer(*(question.context, question.text)[:: 1 if family == "xlnet" else -1], return_tensors="pt")
        outside = torch.tensor([side != int(family != "xlnet") for side in inputs.sequence_ids()])
        if head == "qa":
            output = model(**inputs)
            table = (output.start_logits.T + output.end_logits).masked_fill(
                outside | outside[:, None] | ~torch.ones(len(outside), len(outside)).triu().tril(29).bool(), -torch.inf
            )
            start, end = divmod(int(table.argmax()), len(outside))
        else:
            output = model(**inputs, p_mask=outside[None].float())
            start = int(output.start_top_index[0, 0])
            end = int(output.end_top_index[0, 0])
        theirs.append(tokenizer.decode(inputs.input_ids[0, start : end + 1]).strip())
    assert not any(report.values()) and theirs == predictions(tmp_path / "said.jsonl")


@pytest.mark.parametrize("family", ["t5", "unilm"])
def test_seq2seq_learns_from_line_aligned_files(family, trained, tmp_path, cli):
    sources = random.Random(0).choices(COLOURS, k=64)
    (tmp_path / "a.src").write_text("".join(f"paint it {colour}\n" for colour in sources))
    (tmp_path / "a.tgt").write_text("".join(f"it is {colour} now\n" for colour in sources))
    targets = ("--train-target", tmp_path / "a.tgt", "--valid-target", tmp_path / "a.tgt")
    settings = (
        "train.steps=250",
        "optimizer.lr=6e-3",
        "task.prefix=say: ",
        "task.valid_limit=8",
        "task.decoding.max_new_tokens=12",
    )
    result = finetune(
        "seq2seq", trained(family), tmp_path / "a.src", tmp_path / "a.src", tmp_path / "run", *settings, *targets
    )
    assert result["first_scores"]["rougeL"] < 30 and result["best_scores"] == pytest.approx(
        dict.fromkeys(("bleu", "rouge1", "rouge2", "rougeL"), 100)
    )
    assert cli("generate", tmp_path / "run", "paint it green", "--beams", 2).out == "it is green now\n"


@pytest.mark.parametrize(("family", "lanes"), [("xlnet", 2), ("t5", 5), ("elmo", 2)])
def test_evaluate_lm_gives_the_runs_held_out_loss(family, lanes, corpus, trained, text_file):
    """A memory follows its lane, so such a run has as many as `evaluate lm` reads in."""
    run = trained(family, f"batch.global_size={lanes}", "train.valid_batches=999")
    assert result_of("evaluate", "lm", run, "--data", corpus)["loss"] == pytest.approx(
        history(run)[-1]["valid_loss"], rel=1e-5
    )
    assert result_of("evaluate", "lm", run, "--data", text_file, "--limit", 11)["examples"] == 11


SQUAD = {
    "data": [
        {
            "paragraphs": [
                {
                    "context": "It is red.",
                    "qas": [
                        {"question": "Fine?", "answers": []},
                        {"id": "x7", "question": "Which?", "answers": [{"text": "blue", "answer_start": 6}]},
                    ],
                }
            ]
        }
    ]
}


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("classify", "a.csv", "text,kind\nred,warm\n", "a.csv, line 2: there is no column named label"),
        (
            "classify",
            "a.csv",
            "text,label\nred,warm\n\nblue,cool\n",
            "a.csv, line 4: the label 'cool' is unknown. Did you mean 'cold'?",
        ),
        (
            "classify",
            "a.jsonl",
            '{"text": "a", "label": "warm"}\n{"label": "warm"}\n',
            "a.jsonl, line 2: there is no field 'text'",
        ),
        (
            "qa",
            "a.json",
            json.dumps(SQUAD, indent=1),
            "a.json, record 1: the answer 'blue' to question x7 is not in its passage",
        ),
        ("seq2seq", "a.txt", "one\ntwo\nthree\n", "a.txt, line 3: it has no partner"),
    ],
    ids=range(5),
)
def test_a_bad_example_is_named_by_file_and_line(task, name, content, message, trained, tmp_path):
    (tmp_path / name).write_text(content)
    (tmp_path / "two.txt").write_text("one\ntwo\n")
    train = {
        "classify": labelled(tmp_path / "train.csv", 9),
        "qa": questions(tmp_path / "train.json", 2),
        "seq2seq": tmp_path / "two.txt",
    }[task]
    targets = ("--train-target", train, "--valid-target", train) if task == "seq2seq" else ()
    ended = launch(
        "finetune",
        task,
        trained("unilm"),
        "--train",
        train,
        "--valid",
        tmp_path / name,
        "--out",
        tmp_path / "run",
        *targets,
    )
    assert ended.status == 2 and message in ended.err and not (tmp_path / "run").exists()


def test_truncation_is_counted_and_a_missing_head_is_refused(trained, tmp_path):
    (tmp_path / "a.csv").write_text(f"words,kind\n{'long ' * 599},a\nshort,b\n")
    command = ("--data", tmp_path / "a.csv", "task.input=words", "task.target=kind", "--json")
    ended = launch("evaluate", "classify", trained("t5"), *command).ok()
    assert json.loads(ended.out)["truncated"] == 1 and "1 of 2 examples are truncated" in ended.err
    assert "not trained for this" in launch("evaluate", "classify", trained("bert"), *command).err


def test_scores_are_the_official_ones():
    assert answer_scores("The Eiffel  Tower!", ["Paris", "eiffel tower"], False) == (100, 100)
    assert answer_scores("a tower, a tall tower", ["the Eiffel Tower"], False) == (0, pytest.approx(40))
    assert answer_scores("an", [], False) == (100, 100) and answer_scores("U.S.", [], False) == (0, 0)
    assert answer_scores("308 分。", ["308分"], True) == (100, 100) and answer_scores("长江水", ["长江"], True) == (
        0,
        pytest.approx(80),
    )
    assert class_f1("1100", "1011", "01") == pytest.approx(40) and class_f1("aabc", "abbc", "abc") == pytest.approx(
        700 / 9
    )


@pytest.mark.parametrize(
    ("name", "count", "impossible"),
    [
        ("squad-dev-v1.1.json.gz", 10570, 0),
        ("squad-dev-v2.0-sample.json", 1407, 702),
        ("squad-train-sample.no-offsets.json.gz", 4000, 0),
        ("xquad.zh.json.gz", 1190, 0),
    ],
)
def test_public_question_files_read_with_right_offsets(name, count, impossible, corpora):
    read = read_questions(str(corpora / "qa" / name), ReadOptions())
    assert (len(read), sum(not question.answers for question in read)) == (count, impossible)
    assert all(
        question.context.startswith(answer.text, answer.start) for question in read for answer in question.answers
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_t5_small_scores_mrpc_as_published(corpora, hub):
    assert result_of(
        "evaluate", "classify", hub("google-t5/t5-small"), "--data", corpora / "classification/mrpc/dev.tsv"
    )["accuracy"] == pytest.approx(100 * 327 / 408)


@pytest.mark.parametrize(
    "answers", [[{"text": "red", "answer_start": None}], {"text": ["red"], "answer_start": [None]}]
)
def test_a_null_offset_is_no_offset(answers, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"context": "It is red.", "question": "Which?", "answers": answers}))
    assert read_questions(str(tmp_path / "a.jsonl"), ReadOptions())[0].answers == (("red", 6),)


@pytest.mark.parametrize(
    ("written", "start", "warns"),
    [("9", 9, False), ("9.0", 9, False), ("8", 9, True), ("", 0, False), ("-1", 0, False), ("second", 0, True)],
)
def test_an_offset_picks_the_place_or_is_warned_of(written, start, warns, tmp_path, caplog):
    (tmp_path / "a.csv").write_text(f"context,question,answer,answer_start\nred then red,Which?,red,{written}\n")
    assert read_questions(str(tmp_path / "a.csv"), ReadOptions())[0].answers == (("red", start),)
    assert ("not at their answer_start" in caplog.text) == warns
