"""`data preview RUN --step N`, against the rows that real runs sent to their models."""

import io
import json
import os
import re
import shutil
from itertools import pairwise, product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.origins import OriginFinder
from maskwork.data_pipeline.loader.skipping import batch_of
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.readers import find_inputs
from maskwork.runs.history import batch_line
from maskwork.training.past import recording
from tests.corpus import tiny
from tests.data_pipeline.chat_templates import chat, chat_tokenizer
from tests.io.test_remote import store  # noqa: F401
from tests.marks import exhaustive, slow
from tests.ranks import Job, history, launch, wait_for
from tests.recipes import prepared

STORED = Path(__file__).parents[1] / "stored"
WORDS = ["".join(letters) for letters in product("qxz", ascii_lowercase[:10], "jkvw")]
QUIET = ("train.valid_every=0", "monitoring.tensorboard=false", "batch.global_size=4", "model.layers=2")


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """A corpus in which each document repeats one word, which is one token and the document's id."""
    folder, lengths = tmp_path_factory.mktemp("named"), np.random.default_rng(0).integers(3, 40, len(WORDS))
    records = ({"id": word, "text": f" {word}" * length} for word, length in zip(WORDS, lengths, strict=True))
    (folder / "words.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Preparation(find_inputs([folder / "words.jsonl"]), folder / "corpus", vocab_size=700).run()
    return folder / "corpus"


def note_rows(rank):
    """Each rank writes down what it hands to its model, in the run's own folder. A waypoint comes every 4 batches."""
    from maskwork.training.step_runner import StepRunner

    run, recording.WAYPOINT_BATCHES = StepRunner.run, 4

    def noting(runner, batch, counts, memory, number):
        with Path(os.environ["SEEN"]).open("a") as file:
            for rows in (packed.to("cpu") for packed in batch.micro_batches if number):
                for row, ids, labels in zip(rows.rows, rows.inputs.ids, rows.labels, strict=True):
                    print(json.dumps([number, int(row), ids.tolist(), labels.tolist()]), file=file, flush=True)
        return run(runner, batch, counts, memory, number)

    StepRunner.run = noting


class Watched:
    """Runs that note their rows in one file, where a step that is done again replaces the first try."""

    def __init__(self, folder, cli):
        self.file, self.cli = folder / "seen", cli

    def train(self, *arguments, ranks=1):
        launch(*arguments, ranks=ranks, before=note_rows, environment={"SEEN": str(self.file)}).ok()

    def preview(self, run, step, *more):
        ended = self.cli("data", "preview", run, "--step", step, "--json", *more)
        assert ended.status == 0, ended.err
        return json.loads(ended.out)

    def check(self, run, steps, *more):
        seen = {}
        for step, row, *fields in map(json.loads, self.file.read_text().splitlines()):
            seen.setdefault(step, {})[row] = fields
        for step in steps:
            examples = self.preview(run, step, *more)["examples"]
            assert [each["row"] for each in examples] == sorted(seen[step]), step
            for example in examples:
                ids, labels = seen[step][example["row"]]
                assert example["ids"] + [0] * (len(ids) - len(example["ids"])) == ids, step
                assert example["labels"] + [-1] * (len(labels) - len(example["labels"])) == labels, step


@pytest.fixture
def watched(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Watched(tmp_path, cli)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 6))), st.integers(0, 30))
def test_a_step_trains_on_the_next_batch_that_is_not_skipped(starts, step):
    skip = [(first, first + more) for first, more in starts]
    kept = [0, *(batch for batch in range(1, 99) if not any(first <= batch <= last for first, last in skip))]
    assert batch_of(step, skip) == kept[step]


@given(st.dictionaries(st.integers(1, 40), st.integers(0, 300)), st.integers(0, 41), st.binary(max_size=9))
def test_bisection_finds_the_last_whole_line_up_to_a_step(sizes, step, torn):
    lines = {each: b'{"step":%d,"x":"%s"}\n' % (each, b"y" * size) for each, size in sorted(sizes.items())}
    before = [line for each, line in lines.items() if each <= step]
    file = io.BytesIO(b"".join(lines.values()) + b'{"step":41,' + torn)
    assert batch_line(file, step) == (b"".join(before[-1:]), len(b"".join(before)))


@pytest.mark.parametrize(
    ("family", "objective"),
    [("gpt", "causal_lm"), ("bert", "masked_lm"), ("xlnet", "permutation"), ("t5", "span_corruption")],
)
def test_a_row_lists_exactly_the_documents_whose_words_it_has(family, objective, named, tmp_path):
    values = {"model": {"family": family}, "objective": {"name": objective}, "out": str(tmp_path)}
    _, inputs = prepared(values | {"data": {"train": str(named), "seq_len": 48}, "batch": {"global_size": 4}})
    mixture, vocabulary = inputs.loaders.train, inputs.tokenizer.vocabulary
    batches = [batch for _, batch in zip(range(12), mixture.batches(range(4)), strict=False)]
    finder = OriginFinder(mixture, vocabulary, list)
    for (before, batch), row in product(pairwise(batches), range(4)):
        example = batch.examples[row]
        ids = example.inputs.ids.copy()
        if family == "bert":  # Some targets show a random word.
            ids[example.targets] = example.labels
        words = {vocabulary.spellings[token].decode().strip() for token in (*ids, *example.labels) if token >= 0}
        origins = finder.origins(row, before.number, before.cursors[row])
        assert {origin.id for origin in origins} == words & set(WORDS)
        assert {Path(origin.file).name for origin in origins} == {"words.jsonl"}


@pytest.mark.slow
def test_every_step_of_a_run_with_phases_and_skips_and_the_same_by_replay(watched, named, monkeypatch, tmp_path):
    phases = "phases=[{after_step: 7, batch: {global_size: 6}, data: {seq_len: 13}}]"
    source = f"data.train=[{{path: {named}}}, {{path: {os.path.relpath(named.parent)}/words.jsonl}}]"
    more = (source, phases, "train.skip_batches=[[3,4],[10,15]]", "train.steps=14", "checkpoint.every=5")
    watched.train(*tiny("gpt", named, "run", *QUIET, *more))
    (elsewhere := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(elsewhere)
    run, made, read = tmp_path / "run", [], Mixture._read
    monkeypatch.setattr(Mixture, "_read", lambda self, number, *rest: made.append(number) or read(self, number, *rest))
    watched.check(run, [14])
    assert 19 <= min(made) <= max(made) == 22, "It reads only from the last waypoint on."
    watched.check(run, range(1, 14))
    assert watched.preview(run, 8) | {"examples": 0, "highest_losses": 0} == {
        "step": 8, "batch": 16, "phase": 2, "rows": 6, "examples": 0, "highest_losses": 0
    }  # fmt: skip
    shutil.rmtree(run / "data")
    watched.check(run, [9])
    assert "its last is step 14" in watched.cli("data", "preview", run, "--step", 15).err

    (run / "config.yaml").write_text((settings := (run / "config.yaml").read_text()).replace("seed: 0", "seed: 1"))
    assert "no longer come out" in watched.cli("data", "preview", run, "--step", 2).err
    (run / "config.yaml").write_text(settings)

    monkeypatch.chdir(tmp_path)
    (run / "batches.jsonl").unlink()
    watched.check(run, [4, 8, 13])
    shutil.rmtree(run / "checkpoints")
    watched.check(run, [13])


@pytest.mark.slow
def test_rows_follow_a_rollback_an_amendment_a_branch_and_other_layouts(watched, named):
    command = tiny("xlnet", named, "run", *QUIET, "train.steps=16", "checkpoint.every=3", "checkpoint.keep=2")
    watched.train(*command, "train.stop_at=8", ranks=2)
    shutil.rmtree("run/checkpoints/step-00000008")
    with Path("run/batches.jsonl").open("a") as file:
        file.write('{"step":9,"bat')
    amended = (*command, "batch.global_size=6", "train.skip_batches=[[8,9]]", "--amend")
    watched.train(*amended, "parallel.pipeline=2", "train.stop_at=11", ranks=2)
    watched.train(*amended, "parallel.tensor=2", ranks=2)
    watched.check("run", range(1, 17))
    lines = [json.loads(line) for line in Path("run/batches.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 17))
    for step in (3, 9, 14):  # One of each layout.
        losses, targets = zip(
            *((x["loss"], len(x["labels"])) for x in watched.preview("run", step)["examples"]), strict=True
        )
        assert np.average(losses, weights=targets) == pytest.approx(history("run")[step - 1]["loss"], rel=1e-4)

    branch = ("out=branch", "train.branch_from=run/checkpoints/step-00000015", "train.steps=18", "data.seq_len=15")
    watched.train("train", "run/config.yaml", *branch, "parallel.tensor=1")
    shutil.rmtree("run")
    watched.check("branch", [2, 7, 15, 16, 18])


@pytest.mark.slow
def test_a_supervised_pair_names_its_record_and_a_moved_source_is_found(watched, named):
    pairs = ({"id": f"pair-{word}", "q": f" {word}", "a": f" {word}" * 2} for word in WORDS)
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    shutil.copytree(named, "text")
    sources = "data.train=[{path: text, weight: 1}, {path: pairs.jsonl, input: q, target: a, weight: 2}]"
    watched.train(*tiny("t5", named, "run", *QUIET, sources))
    Path("text").rename("moved")
    refused = watched.cli("data", "preview", "run", "--step", 5)
    assert refused.status == 2 and "data.train=PATH" in refused.err
    watched.check("run", range(1, 7), "data.train=moved")
    examples = [each for step in (5, 6) for each in watched.preview("run", step, "data.train=moved")["examples"]]
    assert {each["source"] for each in examples} == {"text", "pairs.jsonl"}
    for each in (each for each in examples if each["objective"] == "supervised"):
        assert [origin["id"] for origin in each["documents"]] == [f"pair-{each['input'].split()[0][:3]}"]


@pytest.fixture(params=[slow("file"), exhaustive("s3")])
def url(request, tmp_path, model_cache):
    if request.param == "file":
        return f"file://{tmp_path}/store"
    request.getfixturevalue("store")
    return "s3://box/bert"


def test_a_run_in_a_store_is_previewed_there_and_on_the_disk_that_resumes_it(watched, named, url):
    command = (*QUIET, f"checkpoint.remote={url}", "train.steps=9")
    watched.train(*tiny("bert", named, "first", *command, "train.stop_at=6"))
    shutil.rmtree("first")
    watched.check(url, [1, 6])
    watched.train(*tiny("bert", named, "second", *command))
    watched.check("second", [5, 7])
    watched.check(url, [9])
    branch = ("out=branch", f"train.branch_from={url}/checkpoints/step-00000006", "checkpoint.remote=null")
    watched.train("train", "second/config.yaml", *branch)
    assert watched.preview("branch", 3)["highest_losses"] == watched.preview("second", 3)["highest_losses"] != []


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_is_previewed_while_it_is_going(watched, named):
    arguments = tiny("elmo", named, "run", *QUIET, "train.steps=100000", "checkpoint.every=0")
    with Job(*arguments, before=note_rows, environment={"SEEN": str(watched.file)}):
        wait_for(lambda: len(history("run")) > 10)
        examples = watched.preview("run", 10)["examples"]
    watched.check("run", [10])
    for each in examples:
        assert {origin["id"] for origin in each["documents"]} >= set(each["input"].split()) & set(WORDS) != set()


@pytest.mark.slow
def test_a_row_of_chats_names_those_that_it_holds_and_none_that_it_passed_over(watched):
    chat_tokenizer().save_pretrained("tokenizer")
    long = "So, " * 99
    chats = (
        {"id": f"#{n}!", "messages": chat(f"#{n}! {long * (n % 4 == 0)}", "Yes. " * (n % 3 + 1))} for n in range(80)
    )
    Path("chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in chats))
    watched.train(*tiny("llama", "chats.jsonl", "run", *QUIET, "data.tokenizer=tokenizer", "data.seq_len=90"))
    watched.check("run", range(1, 7))
    for each in watched.preview("run", 6)["examples"]:
        assert [origin["id"] for origin in each["documents"]] == re.findall(r"#\d+!", each["input"]) != []


@pytest.mark.slow
def test_a_contrastive_step_has_one_source_and_each_row_one_pair(watched):
    for name, words in (("a", WORDS[:60]), ("b", WORDS[60:])):
        pairs = ({"id": word, "q": word, "d": f"{word} " * 3} for word in words)
        Path(f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    sources = "data.train=[{path: a.jsonl, input: q, target: d}, {path: b.jsonl, input: q, target: d}]"
    watched.train(*tiny("bert", "null", "run", *QUIET, sources, "objective.name=contrastive", "data.vocab_size=400"))
    watched.check("run", range(1, 7))
    examples = watched.preview("run", 6)["examples"]
    assert len({each["source"] for each in examples}) == 1
    for each in examples:
        (origin,) = each["documents"]
        assert origin["id"] in each["query"] and Path(origin["file"]).name == each["source"] and each["loss"] > 0


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        exhaustive("llama", ["objective.name=block_diffusion", "data.seq_len=24"], 1),
        exhaustive("unilm", ["objective.name=pseudo_masked_lm"], 1),
        exhaustive("bert", ["objective.name=replaced_tokens"], 1),
        exhaustive("llama", ["parallel.context=2", "data.seq_len=24"], 4),
    ],
)
def test_other_objectives_and_layouts(family, settings, ranks, watched, named):
    watched.train(*tiny(family, named, "run", *QUIET, *settings), ranks=ranks)
    watched.check("run", [1, 6])
    assert all(each["documents"] for each in watched.preview("run", 6)["examples"])


@pytest.mark.slow
def test_a_run_of_the_first_release_is_previewed_from_where_this_one_resumed_it(watched, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "0.1.0", "copy"))
    watched.train("train", "xlnet/config.yaml", "train.stop_at=null", "checkpoint.every=1")
    watched.check("xlnet", [3, 5])
    Path("xlnet/batches.jsonl").unlink()
    watched.check("xlnet", [5])


def test_what_cannot_be_previewed_is_refused_with_the_reason(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "0.1.0", tmp_path / "copy"))
    run = next(Path().rglob("config.yaml")).parent
    for arguments, reason in (
        (("gpt-tiny", "--step", 1), "is not a run"),
        ((run,), "with --step N"),
        ((run, "--step", 1), "read the text in another order"),
        ((run, "--step", 1, "seed=3"), "leave out seed"),
        ((run, "--step", 1, "--phase", 1), "not both"),
    ):
        ended = cli("data", "preview", *arguments)
        assert ended.status == 2 and reason in ended.err, ended.err
