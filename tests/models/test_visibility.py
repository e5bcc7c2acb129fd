"""Change one token: exactly the predictions that may see it move. The rules are written out here anew."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from maskwork.batch import Example, Tokens
from maskwork.inference.runner import Runner
from maskwork.rows.words import spell
from tests.models.support import loaded, random_model
from tests.objectives.support import SEP, choices, example_of


def may_see(name, example, target, token):
    """For a token of the input."""
    inputs = example.inputs
    if name == "permutation":
        return inputs.rank[token] < inputs.rank[target]
    if name in ("masked_lm", "causal_lm"):
        document = np.broadcast_to(inputs.document, len(inputs.ids))
        return document[token] == document[target] and (name == "masked_lm" or token <= target)
    if name == "unilm_seq2seq":
        source_end = np.flatnonzero(inputs.segment == inputs.segment[0])[-1]  # Earlier SEPs end its documents.
        assert inputs.ids[source_end] == SEP
        return token <= max(target, source_end)
    return {"unilm_left_to_right": token <= target, "unilm_right_to_left": token >= target}.get(name, True)


def changed(tokens, index):
    ids = np.array(tokens.ids)
    ids[index] = 3999
    return replace(tokens, ids=ids)


def moved(predict, example, variants):
    # One at a time, because a row's place in a batch may change its rounding.
    logits = torch.cat([predict([row]) for row in (example, *variants)])[:, : len(example.targets)]
    return ((logits[1:] - logits[0]).abs().amax(2) > 0).tolist()


@pytest.mark.parametrize(
    ("family", "settings", "lengths"),
    [
        ("xlnet", {"num_predict": 1}, (1, 2, 3)),
        ("xlnet", {"num_predict": 4}, (4, 5, 8, 9, 10, 17, 33)),
        ("t5", {}, (3, 4, 9, 33)),
        ("t5", {"name": "iid_denoising"}, (3, 17)),
        ("t5", {"name": "prefix_lm"}, (3, 17)),
        ("t5", {"name": "ul2"}, (5, 13)),
        ("bert", {"mask_rate": 0.5}, (3, 4, 9, 33)),
        ("bert", {"mask_rate": 0.5, "next_sentence": True}, (5, 17)),
        ("unilm", {"mask_rate": 0.5}, (5, 6, 9, 33)),
        ("gpt", {}, (2, 3, 17, 33)),
    ],
)
def test_exactly_the_permitted_predictions_move(family, settings, lengths):
    predict = Runner.of(loaded(random_model(family, vocab_size=4000)), torch.device("cpu"))
    checked = 0
    for length in lengths:
        for choice in choices(family, length, **settings):
            for seed in range(3):
                example = example_of(choice.objective, seed, backward=family == "xlnet" and seed == 1, documents=0.15)[
                    1
                ]
                tokens = range(len(example.inputs.ids))
                got = moved(
                    predict, example, [replace(example, inputs=changed(example.inputs, token)) for token in tokens]
                )
                assert got == [
                    [may_see(choice.name, example, target, token) for target in example.targets] for token in tokens
                ], (choice.name, length)
                if example.decoder:
                    steps = range(len(example.labels))
                    got = moved(
                        predict, example, [replace(example, decoder=changed(example.decoder, step)) for step in steps]
                    )
                    assert got == [[step <= target for target in steps] for step in steps]
                checked += len(example.targets)
    assert checked


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("length", [1, 2, 7])
def test_elmo_sees_only_the_words_read_so_far(length, backward):
    model = loaded(random_model("elmo", layers=2, characters={"filters": [[2, 8]], "per_word": 6}))

    def example(words):
        return Example(
            Tokens(np.zeros(length, int), characters=spell(words, 6)),
            np.arange(length),
            np.zeros(length, int),
            backward=backward,
        )

    words = [b"w%d" % index for index in range(length)]
    variants = [example([*words[:index], b"zzz", *words[index + 1 :]]) for index in range(length)]
    assert moved(Runner.of(model, torch.device("cpu")), example(words), variants) == [
        [index <= target for target in range(length)] for index in range(length)
    ]


@pytest.mark.parametrize("family", ["xlnet", "t5", "unilm", "gpt"])
def test_padding_changes_nothing(family):
    predict = Runner.of(loaded(random_model(family, vocab_size=4000)), torch.device("cpu"))
    short, long = (example_of(choices(family, length)[-1].objective)[1] for length in (11, 30))
    torch.testing.assert_close(
        predict([short, long])[0, : len(short.targets)], predict([short])[0], atol=1e-4, rtol=1e-4
    )
