"""The bound against enumeration, and the sampler against a plain loop. Both references run on transformers' model."""

import functools
import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import maskwork
from maskwork.checkpoint.exporting import export_model
from maskwork.collation import StackedRows, collate, count_rows
from maskwork.config import ObjectiveConfig
from maskwork.data_pipeline.keyed_random import spread
from maskwork.inference.diffusion import schedule
from maskwork.models import ForwardContext
from maskwork.models.step_values import StepValues
from maskwork.objectives import ObjectiveContext, Window, build_objectives
from maskwork.rows.packing import Text
from maskwork.runs.models import open_model
from tests.models.support import loaded, random_model

TEXT = "the name of a class."


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("diffusion")
    export_model(random_model("bert", corpus, layers=2), out)
    return out


@pytest.fixture(scope="module")
def stock(folder):
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def enumerated(stock):
    """The negative log-likelihood of writing the six tokens in each of their 720 orders."""
    model, tokenizer = stock
    row = tokenizer(TEXT).input_ids
    assert len(row) == 8

    @functools.cache
    def log_probabilities(masked):
        ids = [tokenizer.mask_token_id if place in masked else token for place, token in enumerate(row)]
        return model(torch.tensor([ids])).logits[0].log_softmax(1)[range(8), row].tolist()

    orders = itertools.permutations(range(1, 7))
    return np.array([-sum(log_probabilities(frozenset(order[n:]))[order[n]] for n in range(6)) for order in orders])


def test_the_bound_equals_enumeration(folder, enumerated):
    saved = open_model(folder)
    context = ObjectiveContext(8, saved.tokenizer.vocabulary, saved.config)
    objective = build_objectives(context, ObjectiveConfig(name="masked_diffusion"))[0].objective
    text = Text(saved.tokenizer.vocabulary.encode(TEXT), np.zeros(6, np.uint8))
    window, rng = Window(text.tokens, text.starts, held_out=True), np.random.default_rng(0)
    # A batch that has each number of masks equally often, and each choice of that many places.
    batch = []
    for count in range(1, 7):
        drawn = [objective(replace(window, quantile=(count - 0.5) / 6), rng) for _ in range(300)]
        distinct = list({tuple(example.targets): example for example in drawn}.values())
        assert len(distinct) == math.comb(6, count)
        batch += distinct * (60 // len(distinct))
    counts = count_rows(StackedRows.of(batch), [0] * len(batch), 1)
    values = StepValues(divisors={"target": counts["targets"].sum()})
    loss = loaded(saved)(ForwardContext(collate(batch, 0), values=values)).total
    assert loss.item() == pytest.approx(enumerated.mean() / 6, rel=1e-5)


def test_evaluate_gives_that_bound_in_bits_per_byte(folder, enumerated, tmp_path, cli):
    (tmp_path / "text.jsonl").write_text((json.dumps({"text": TEXT}) + "\n") * 64)
    settings = ("objective.name=masked_diffusion", "data.seq_len=8")
    result = json.loads(cli("evaluate", "lm", folder, "--data", tmp_path / "text.jsonl", *settings, "--json").out)
    assert (result["likelihood"], result["draws"]) == ("bound", 8) and 60 * 6 < result["targets"] <= 64 * 6
    # Not exactly: the corpus's blocks cut a few of the texts in two.
    assert result["bits_per_byte"] == pytest.approx(result["loss"] * 6 / math.log(2) / len(TEXT), rel=0.01)
    assert result["loss"] == pytest.approx(enumerated.mean() / 6, rel=0.02)


def test_any_run_of_rows_covers_the_levels_of_noise():
    for first, batch in itertools.product((0, 8, 1000), range(20)):
        quantiles = np.sort([spread(row, batch) for row in range(first, first + 8)])
        assert np.diff(quantiles, append=quantiles[0] + 1).max() < 1.5 / 8


@pytest.mark.parametrize(("block", "quotas"), [(8, [1] * 8), (8, [3, 3, 2]), (4, [2, 1, 1])])
def test_the_sampler_fills_in_what_it_is_surest_of(block, quotas, folder, stock):
    model, tokenizer = stock
    special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    prompts, expected = ["The for statement", "A", ""], []
    for prompt in prompts:
        *before, closing = tokenizer(prompt).input_ids
        ids = torch.tensor([*before, *[tokenizer.mask_token_id] * 8, closing])
        for start, quota in itertools.product(range(len(before), len(before) + 8, block), quotas):
            probabilities = model(ids[None]).logits[0].softmax(1)
            probabilities[:, special] = 0
            confidence, best = probabilities.max(1)
            masks = [place for place in range(start, start + block) if ids[place] == tokenizer.mask_token_id]
            for place in sorted(masks, key=lambda place: -confidence[place])[:quota]:
                ids[place] = best[place]
        expected.append(tokenizer.decode(ids[len(before) : -1]))
    options = {"max_new_tokens": 8, "diffusion_block": block, "diffusion_steps": len(quotas) * 8 // block}
    assert maskwork.load(folder).generate(prompts, **options) == expected


def test_a_schedule_fills_every_place_once():
    for length, block, steps in itertools.product(range(1, 12), range(1, 14), range(1, 14)):
        if steps >= math.ceil(length / block):
            passes = list(schedule(length, block, steps))
            assert sum(count for _, count in passes) == length and len(passes) <= steps


def test_sampling_depends_on_the_seed_and_not_on_the_batch(folder):
    options = {"max_new_tokens": 6, "temperature": 1, "diffusion_order": "random"}
    generate = functools.partial(maskwork.load(folder).generate, ["A class", "is"], **options)
    assert generate(seed=1) == generate(seed=1, rows=1) != generate(seed=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give --diffusion-steps"),
        ({"diffusion_steps": 4, "beams": 2}, "takes no beams"),
        ({"diffusion_steps": 2, "diffusion_block": 8}, "at least 8 diffusion steps"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message, folder):
    with pytest.raises(maskwork.UserError, match=message):
        maskwork.load(folder).generate(["A"], **options)
