"""What a user's objective returns is checked, and one that could teach nothing is refused."""

import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from maskwork import Example, Tokens, UserError
from maskwork.collation import collate
from maskwork.config import read_settings
from maskwork.training.inputs import try_own_objectives
from tests.corpus import tiny
from tests.ranks import launch
from tests.recipes import prepared

LENGTH = 12
STEPS = np.arange(LENGTH)
CHANGES = {
    "fractions in `inputs.rank`": lambda e: replace(e, inputs=replace(e.inputs, rank=STEPS / LENGTH)),
    "boolean mask as `targets`": lambda e: replace(e, targets=STEPS < 2, labels=e.inputs.ids),
    "2 in `inputs.segment`, which runs from 0 to 1": lambda e: replace(e, inputs=replace(e.inputs, segment=2)),
    "-1 in `inputs.position`": lambda e: replace(e, inputs=replace(e.inputs, position=STEPS - 1)),
    "512 in `inputs.position`": lambda e: replace(e, inputs=replace(e.inputs, position=STEPS + 501)),
    "`inputs.document` that is neither": lambda e: replace(e, inputs=replace(e.inputs, document=STEPS[1:])),
    "`inputs.ids` of shape": lambda e: replace(e, inputs=Tokens(e.inputs.ids[None])),
    "say how much in `consumed`": lambda e: replace(e, inputs=Tokens(np.append(e.inputs.ids, 1))),
    "ndarray as `inputs`": lambda e: replace(e, inputs=e.inputs.ids),
    "12 in `targets`": lambda e: replace(e, targets=[0, LENGTH]),
    "-100 in `labels`": lambda e: replace(e, labels=[5, -100]),
    "None as `labels`": lambda e: replace(e, labels=None),
    "as `weights`, which takes finite": lambda e: replace(e, weights=np.nan),
    "`hidden` that is neither": lambda e: replace(e, hidden=STEPS > 0),
    "`pair_label`, which needs": lambda e: replace(e, pair_label=1),
    "0 in `consumed`": lambda e: replace(e, consumed=0),
    "returned tuple": lambda e: (e.inputs, e.targets),
    "called sys.exit": lambda e: sys.exit(0),
    "no target that carries a loss": lambda e: replace(e, targets=[], labels=[]),
}


def cloze(window, rng, vocabulary, change=None):
    """Masks in place, and gives lists."""
    labels = window.tokens[[3, 4]].tolist()
    window.tokens[[3, 4]] = vocabulary.need("mask", "cloze")
    example = Example(Tokens(window.tokens), [3, 4], labels)
    return list(CHANGES.values())[change](example) if change is not None else example


def with_marks(window, rng, vocabulary):
    count = rng.integers(1, 4)
    ids = [*window.tokens[:-count], *[vocabulary.need("sep", "with_marks")] * count]
    return Example(Tokens(ids), STEPS[:-count], window.tokens[:-count], consumed=LENGTH - count)


def every_token(window, rng, vocabulary):
    return Example(Tokens(window.tokens), np.arange(len(window)), window.tokens)


def loaders(family, corpus, name, *overrides):
    settings = (f"data.train={corpus}", "out=unused", f"data.seq_len={LENGTH}", f"objective.name={__name__}:{name}")
    values = read_settings(f"{family}-tiny", [*settings, *overrides])
    return prepared(values)[1].loaders


def mixture(*arguments):
    return loaders(*arguments).train


def first_row(loader, steps):
    return [batch.examples[0] for batch in islice(loader.batches(range(1)), steps)]


@pytest.mark.parametrize(("change", "message"), list(enumerate(CHANGES)))
def test_a_bad_example_is_refused_by_its_field(change, message, corpus):
    with pytest.raises(UserError) as refusal:
        try_own_objectives([mixture("bert", corpus, "cloze", f"objective.change={change}")])
    assert message in str(refusal.value) and f"{__name__}:cloze" in str(refusal.value)


def test_writing_to_the_window_leaves_the_corpus_alone(corpus):
    loader = mixture("bert", corpus, "cloze")
    first, again = (collate(first_row(loader, 3), 0) for _ in range(2))
    assert torch.equal(first.labels, again.labels) and (first.labels != first.inputs.ids[:, 3:5]).all()


def test_an_objective_that_says_what_it_consumed_drops_no_text(corpus):
    read, whole = (
        np.concatenate([example.labels for example in first_row(mixture("bert", corpus, name), 9)])
        for name in ("with_marks", "every_token")
    )
    assert len(read) < len(whole) and read.tolist() == whole[: len(read)].tolist()


def test_on_xlnet_targets_see_their_context_or_the_objective_is_refused(corpus):
    (example,) = first_row(mixture("xlnet", corpus, "cloze"), 1)
    for target in example.targets:
        assert np.flatnonzero(example.inputs.rank >= example.inputs.rank[target]).tolist() == [3, 4]
    with pytest.raises(UserError, match="no target that sees any text"):
        try_own_objectives([mixture("xlnet", corpus, "every_token")])


def masks_first(window, rng, vocabulary):
    window.tokens[3] = vocabulary.need("mask", "masks_first")
    return Example(Tokens(window.tokens), [3], window.tokens[[3]])


def neighbours(window, rng, vocabulary, shift, slope):
    return Example(Tokens(window.tokens, rank=slope * STEPS), STEPS[1:-1], window.tokens[STEPS[1:-1] + shift])


def test_labels_that_are_in_sight_are_refused(corpus):
    def tried(shift, slope):
        settings = (f"objective.shift={shift}", f"objective.slope={slope}")
        try_own_objectives([mixture("gpt", corpus, "neighbours", *settings)])

    tried(1, 1)
    tried(-1, -1)
    for shift, slope, place in ((0, 1, "at"), (1, 0, "after"), (-1, 1, "before")):
        with pytest.raises(UserError, match=f"the token {place} its target"):
            tried(shift, slope)
    with pytest.raises(UserError, match="only the mask token"):
        try_own_objectives([mixture("xlnet", corpus, "masks_first")])


def test_a_run_without_targets_is_refused(corpus, tmp_path):
    objective = (f"objective.name={__name__}:cloze", f"objective.change={len(CHANGES) - 1}")
    ended = launch(*tiny("bert", corpus, tmp_path, *objective))
    assert ended.status == 2 and "no target" in ended.err and "failed" in (tmp_path / "status.json").read_text()


def test_planning_imports_no_objective(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.py").write_text("raise RuntimeError('imported')")
    (tmp_path / "run.yaml").write_text(
        "model: {family: bert}\nobjective: {name: mixture, parts: [{name: 'theirs:objective'}]}"
    )
    assert cli("plan", "run.yaml", "--devices=1", "--memory=80GiB").status == 0


def longer(window, rng, vocabulary):
    """Reads a token more than it feeds, and records what it is told of its row."""
    assert vocabulary.fim and vocabulary.decode(vocabulary.encode("a <mask>")) == "a <mask>"
    inputs = Tokens(window.tokens[:-1], rank=STEPS)
    divisor = window.row + 100 * window.held_out
    return Example(inputs, STEPS, window.tokens[1:], weights=window.quantile, divisor=divisor, consumed=LENGTH)


longer.window = lambda length: length + 1
longer.tokens = ["fim"]


def test_an_objective_declares_its_window_and_tokens_and_knows_its_row(corpus):
    data = loaders("gpt", corpus, "longer")
    assert first_row(data.valid[0], 1)[0].divisor == 100
    first, second = (batch.examples for batch in islice(data.train.batches(range(8)), 2))
    assert [example.divisor for example in first] == list(range(8)) and first[0].labels[-1] == second[0].inputs.ids[0]
    assert {int(example.weights * 4) for example in first} == {0, 1, 2, 3} and first[0].weights != second[0].weights
