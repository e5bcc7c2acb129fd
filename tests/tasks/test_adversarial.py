import json
import os
import signal

import pytest

from maskwork.data_pipeline.readers import ReadOptions
from maskwork.tasks.squad import read_questions
from tests.ranks import launch
from tests.tasks.support import finetune, questions, result_of

SMALL = (
    "attack.candidates=30",
    "attack.length=4",
    "attack.rows=4",
    "attack.steps=15",
    "attack.repel=0",
    "data.seq_len=64",
)


@pytest.fixture(scope="module")
def reader(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    finetune(
        "qa",
        trained("bert"),
        questions(folder / "train.json", 200),
        questions(folder / "valid.json", 16),
        folder / "run",
        "train.steps=60",
        "data.seq_len=64",
    )
    return folder


def stop_after_one_batch(rank):
    from maskwork.tasks.adversarial.perturbation import Perturber

    attack = Perturber.attack
    Perturber.attack = lambda *arguments: (os.kill(os.getpid(), signal.SIGTERM), attack(*arguments))[1]


def test_attacks_keep_the_gold_offsets_and_do_not_depend_on_ranks_or_stops(reader, tmp_path):
    command = ("attack", reader / "run", "--data", reader / "valid.json", *SMALL, "--out")
    assert result_of(*command, tmp_path / "one.json")["attacked"] == 16
    assert result_of(*command, tmp_path / "two.json", before=stop_after_one_batch) == {"stopped": True}
    assert "1 of 4 batches are already attacked" in launch(*command, tmp_path / "two.json", ranks=2).ok().err
    assert (tmp_path / "one.json").read_text() == (tmp_path / "two.json").read_text() and len(
        list(tmp_path.iterdir())
    ) == 2
    paragraphs = json.loads((tmp_path / "one.json").read_text())["data"][0]["paragraphs"]
    for paragraph, before in zip(paragraphs, read_questions(str(reader / "valid.json"), ReadOptions()), strict=True):
        (answer,), context = paragraph["qas"][0]["answers"], paragraph["context"]
        assert (
            context.startswith(before.answers[0].text, answer["answer_start"])
            and len(context.split()) == len(before.context.split()) + 4
        )


def test_hardening_gathers_examples_and_resumes(reader, tmp_path):
    files = ("--train", reader / "train.json", "--valid", reader / "valid.json", "--out", tmp_path)
    command = ("harden", reader / "run", *files, *SMALL, "harden.share=0.04", "monitoring.port=0")
    first = result_of(*command, "harden.rounds=1")
    both = result_of(*command, "harden.rounds=2", ranks=2)
    assert both["rounds"][0] == first["rounds"][0] and [r["attacked"] for r in both["rounds"]] == [8, 8]
    assert (tmp_path / "round-2" / "metrics.jsonl").read_text().count("\n") == 2, "16 + 16 examples"
    assert (
        result_of("evaluate", "qa", tmp_path, "--data", reader / "valid.json")["f1"]
        == both["rounds"][1]["clean_after"]["f1"]
    )
    assert len(result_of(*command, "harden.rounds=4", "harden.threshold=99")["rounds"]) == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_attack_misleads_a_real_reader_and_random_words_do_not(corpora, hub, tmp_path):
    command = (
        "attack",
        hub("distilbert/distilbert-base-cased-distilled-squad"),
        "--data",
        corpora / "qa/squad-dev-v1.1.json.gz",
        "--limit",
        4,
        "attack.repel=0",
        "--out",
    )
    attacked = result_of(*command, tmp_path / "a.json", "attack.steps=25")
    random = result_of(*command, tmp_path / "b.json", "attack.steps=0")
    assert attacked["f1"] <= min(attacked["clean_f1"] - 25, random["f1"] - 15)
