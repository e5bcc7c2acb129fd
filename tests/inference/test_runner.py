from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import maskwork
from maskwork.inference.passes import fill_passes
from maskwork.inference.runner import Runner
from maskwork.rows import Vocabulary, row_format
from tests.inference.test_outputs import STORED
from tests.models.support import loaded, random_model

VOCABULARY = Vocabulary(601, frozenset(range(6)), {"pad": 0, "eos": 1, "cls": 2, "sep": 3, "mask": 4}, sentinels=(5,))


@given(st.lists(st.integers(1, 400), max_size=60), st.integers(1, 900), st.none() | st.integers(1, 9), st.booleans())
def test_passes_hold_each_example_once_within_their_limits(lengths, tokens, most, packed):
    passes = fill_passes(lengths, tokens, most, packed)
    assert sorted(number for rows in passes for row in rows for number in row) == list(range(len(lengths)))
    for rows in passes:
        width = max(sum(lengths[number] for number in row) for row in rows)
        assert len(rows) * width <= tokens or rows == [rows[0][:1]]
        assert sum(map(len, rows)) <= (most or len(lengths)) and (packed or all(len(row) == 1 for row in rows))


def test_packed_passes_of_sentences_are_nearly_all_text():
    lengths = np.random.default_rng(0).integers(4, 60, 2000).tolist()
    passes = fill_passes(lengths, 2048, None, packed=True)
    assert len(passes) * 2048 < 1.04 * sum(lengths)


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        *((family, "lm", {}) for family in ("xlnet", "t5", "unilm", "bert", "gpt")),
        ("bert", "lm", {"padding_id": 0, "next_sentence": True}),
        ("llama", "lm", {"window": 4}),
        ("modernbert", "lm", {"window": 4}),
        *((family, "classify", {"labels": ("a", "b", "c")}) for family in ("xlnet", "bert", "gpt", "modernbert")),
        *((family, "qa", {}) for family in ("xlnet", "bert")),
    ],
)
def test_an_example_gets_among_others_what_it_gets_alone(family, head, settings):
    saved = random_model(family, head=head, **settings)
    rows, runner = row_format(saved.config, VOCABULARY), Runner.of(loaded(saved), torch.device("cpu"))
    rng = np.random.default_rng(0)
    texts = [rng.integers(6, 601, length) for length in rng.integers(2, 40, 25)]
    examples = [rows.to_score(text, 1) if head == "lm" else rows.to_classify(text, text[:3]) for text in texts]
    together = replace(runner, tokens=300).predictions(examples, lambda _, outputs: outputs.clone())
    for example, outputs in zip(examples, together, strict=True):
        torch.testing.assert_close(outputs, runner([example])[0], atol=1e-4, rtol=1e-4)
    if head == "lm":
        labels = (torch.from_numpy(example.labels) for example in examples)
        expected = [
            float(torch.nn.functional.cross_entropy(*pair, reduction="sum"))
            for pair in zip(together, labels, strict=True)
        ]
        assert runner.losses(examples).tolist() == pytest.approx(expected, rel=1e-4)


def test_load_takes_a_precision_and_gives_fp32_on_the_host():
    exact, rounded = (
        maskwork.load(STORED / "xlnet", device="cpu", precision=precision).embed(["The for statement", "A class"])
        for precision in ("fp32", "bf16")
    )
    assert rounded.dtype == torch.float32 and 1e-4 < (rounded - exact).norm() / exact.norm() < 5e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "tpu"}, "auto, cpu, cuda"), ({"device": "cuda:0"}, "finds 0 GPUs"), ({"precision": "int8"}, "bf16")],
)
def test_load_refuses_what_it_cannot_run_on(options, message):
    with pytest.raises(maskwork.UserError, match=message):
        maskwork.load(STORED / "xlnet", **options)
