"""Rows that hold copies of their text, against transformers' models run once for each block or span."""

import functools
import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

import maskwork
from maskwork.checkpoint.exporting import export_model
from maskwork.collation import StackedRows, collate, count_rows
from maskwork.config import ObjectiveConfig, read_settings
from maskwork.data_pipeline.keyed_random import spread
from maskwork.models import ForwardContext
from maskwork.models.step_values import StepValues
from maskwork.ops import Visibility
from maskwork.planning.layout import workload
from maskwork.runs.models import open_model
from tests.models.support import loaded, random_model
from tests.objectives.support import CLS, EOS, FIRST_TEXT, MASK, SEP, VOCABULARY, choices, example_of, window_for
from tests.recipes import config_of

PSEUDO = 8
WITH_PSEUDO = replace(VOCABULARY, pseudo=(PSEUDO,))
BOTH = ("block_diffusion", "pseudo_masked_lm")
SHAPES = {"bert": {}, "gpt": {}, "llama": {"kv_heads": 2}, "modernbert": {"window": 8}}


def objective_of(family, length, name, **settings):
    return choices(family, length, WITH_PSEUDO, name=name, **settings)[0].objective


def seen_in(example):
    tokens = collate([example], 0).inputs
    return Visibility(*2 * (tokens.document, tokens.rank), key_private=tokens.private).dense()[0]


@functools.cache
def exported(family, corpus, folder):
    """Ours, transformers' and the folder. Both read both ways."""
    saved = random_model(family, corpus, layers=2, vocab_size=4000, **SHAPES[family])
    export_model(replace(saved, config=saved.config.directed(False)), folder / family)
    kind = transformers.AutoModelForMaskedLM if "bert" in family else transformers.AutoModelForCausalLM
    return open_model(folder / family), kind.from_pretrained(folder / family, attn_implementation="eager")


@pytest.fixture(scope="module")
def models(corpus, tmp_path_factory):
    return functools.partial(exported, corpus=corpus, folder=tmp_path_factory.mktemp("copies"))


def stock_logits(stock, ids, position, order):
    """Each token sees those that are not after it in this order."""
    ids, position, order = (torch.as_tensor(np.array(x)) for x in (ids, position, order))
    seen = order[None, :] <= order[:, None]
    mask = torch.where(seen, 0, -1e30)[None, None]
    if stock.config.model_type == "modernbert":
        near = (position[None, :] - position[:, None]).abs() <= stock.config.local_attention // 2
        mask = {"full_attention": mask, "sliding_attention": mask.masked_fill(~near, -1e30)}
    return stock(ids[None], position_ids=position[None], attention_mask=mask).logits[0]


def documents_of(example):
    """For each: its true tokens, its input's indices, and the targets among those."""
    tokens, true = example.inputs, example.inputs.ids.copy()
    true[example.targets] = example.labels
    for document in np.unique(tokens.document):
        own = np.flatnonzero(tokens.document == document)
        text = np.zeros(tokens.position[own].max() + 1, np.int64)
        text[tokens.position[own]] = true[own]
        yield text, own, np.intersect1d(own, example.targets)


def loss_by_blocks(stock, example, size):
    """Once for each block: the true text before it, and then the block with its masks."""
    total = tokens = 0
    for text, _, targets in documents_of(example):
        masks = example.inputs.position[targets]
        for start in range(0, len(text), size):
            ids, own = text[: start + size].copy(), masks[(masks >= start) & (masks < start + size)]
            ids[own], places = MASK, np.arange(len(ids))
            count = (text[start : start + size] != CLS).sum()
            logits = stock_logits(stock, ids, places, places // size)[own]
            total += count * F.cross_entropy(logits, torch.tensor(text[own]))
            tokens += count
    return total, tokens


def loss_by_spans(stock, example):
    """Once for the masks, and once for each span: the masked text, the true spans before it, and its pseudo-masks."""
    tokens, total, hidden = example.inputs, 0, 0
    for text, _, targets in documents_of(example):
        pseudo = targets[tokens.ids[targets] == PSEUDO]
        spans = [tokens.position[pseudo[tokens.rank[pseudo] == rank]] for rank in np.unique(tokens.rank[pseudo])]
        if not spans:
            continue
        ids, position, order, masks = text.copy(), np.arange(len(text)), np.zeros(len(text)), np.concatenate(spans)
        ids[masks] = MASK
        logits = [stock_logits(stock, ids, position, order)[masks]]
        for number, span in enumerate(spans, 1):
            position, order = np.append(position, span), np.append(order, [number] * len(span))
            logits.append(stock_logits(stock, np.append(ids, [PSEUDO] * len(span)), position, order)[len(ids) :])
            ids = np.append(ids, text[span])
        total += F.cross_entropy(torch.cat(logits), torch.tensor(text[masks]).repeat(2), reduction="sum")
        hidden += len(masks)
    return total, hidden


@pytest.mark.parametrize(
    ("name", "family"), [*((BOTH[0], family) for family in SHAPES), (BOTH[1], "bert"), (BOTH[1], "modernbert")]
)
def test_losses_and_gradients_equal_transformers_run_once_for_each_part(name, family, models, tmp_path):
    saved, stock = models(family)
    objective = objective_of(family, 30, name, **({"mask_rate": 0.4} if name == BOTH[1] else {}))
    rows = [example_of(objective, seed, documents=0.08)[1] for seed in range(2)]
    assert max(row.inputs.document.max() for row in rows) > 0
    oracle = functools.partial(loss_by_blocks, size=4) if name == BOTH[0] else loss_by_spans
    total, count = map(sum, zip(*(oracle(stock, row) for row in rows), strict=True))
    stock.zero_grad()
    (total / count).backward()

    model, counts = loaded(saved), count_rows(StackedRows.of(rows), [0, 0], 1)
    loss = model(
        ForwardContext(collate(rows, 0), values=StepValues(divisors={"target": counts["targets"].sum()}))
    ).total
    loss.backward()
    assert loss.item() == pytest.approx(total.item() / count, rel=1e-5)
    # Saved as if they were weights, their gradients are read under our names.
    gradients = {name: weight.grad.clone() for name, weight in stock.named_parameters(remove_duplicate=False)}
    twin = type(stock)(stock.config)
    twin.load_state_dict(gradients, strict=False)
    twin.save_pretrained(tmp_path)
    for ours, theirs in zip(model.parameters(), loaded(open_model(tmp_path)).parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.detach(), atol=1e-5, rtol=1e-4)


@given(st.sampled_from(["bert", "gpt"]), st.integers(8, 70), st.integers(1, 8), st.booleans(), st.integers(0, 10**6))
def test_a_row_of_blocks_has_the_papers_mask_and_all_of_its_text(family, length, size, held_out, seed):
    objective = objective_of(family, length, "block_diffusion", block=size)
    window = replace(window_for(objective, seed, documents=0.1), held_out=held_out, quantile=seed / (10**6 + 1))
    example = objective(window, np.random.default_rng(seed))
    tokens = example.inputs
    block, noisy = tokens.position // size, tokens.private
    query, key = block[:, None], block[None, :]
    expected = np.where(noisy[:, None], np.where(noisy, key == query, key < query), ~noisy & (key <= query))
    assert (seen_in(example).numpy() == (expected & (tokens.document[:, None] == tokens.document))).all()
    assert objective.scored_text(example).tolist() == window.tokens[: example.consumed].tolist()
    assert noisy.sum() == len(tokens.ids) - example.copies <= length and example.copies <= objective.copies
    assert example.weights.sum() == pytest.approx(example.divisor) or held_out
    assert example.divisor == example.consumed or not held_out
    assert not example.weights[example.labels == EOS].any() or not held_out
    for text, _, _ in list(documents_of(example))[:-1]:
        assert text[-1] == EOS and len(text) % size == 0 and (text == EOS).sum() <= size


@given(st.integers(4, 70), st.floats(0.01, 1), st.integers(0, 10**6))
def test_no_pseudo_mask_or_mask_sees_its_answer_through_any_number_of_layers(length, rate, seed):
    objective = objective_of("bert", length, "pseudo_masked_lm", mask_rate=rate)
    _, example = example_of(objective, seed, documents=0.1)
    ids, seen = example.inputs.ids, seen_in(example).float()
    assert torch.equal(seen @ seen > 0, seen > 0)
    assert not (seen[example.targets].numpy() * (ids == example.labels[:, None])).any()
    assert example.divisor == (ids == MASK).sum() == (ids == PSEUDO).sum() == max(1, round(rate * example.consumed))
    assert example.labels.min() >= FIRST_TEXT and (ids == CLS).sum() == (ids == SEP).sum()
    assert len(ids) - example.copies <= length and example.copies <= objective.copies


def test_two_in_five_picks_are_spans_of_two_to_six():
    objective, sizes = objective_of("bert", 1500, "pseudo_masked_lm"), []
    for seed in range(40):
        tokens = example_of(objective, seed)[1].inputs
        sizes += np.unique(tokens.rank[tokens.private], return_counts=True)[1].tolist()
    assert np.bincount(sizes)[1:] / len(sizes) == pytest.approx([0.6, *5 * [0.08]], abs=0.04)


def test_each_block_meets_every_level_of_noise_in_a_batch_and_training_may_narrow_them():
    def masks(objective, **window):
        windows = (replace(window_for(objective), quantile=spread(row, 1), **window) for row in range(8, 16))
        rows = [objective(each, np.random.default_rng(0)) for each in windows]
        return np.array([np.bincount(row.inputs.position[row.targets] // 4) for row in rows])

    narrow = objective_of("gpt", 32, "block_diffusion", min_rate=0.5)
    assert all(set(block) == {3, 4} for block in masks(narrow).T)
    assert all(set(block) == {1, 2, 3, 4} for block in masks(narrow, held_out=True).T)


@pytest.mark.parametrize("name", BOTH)
def test_tokens_count_once_and_scores_only_where_they_are_seen(name):
    objective = objective_of("gpt", 256, name)
    whole, packed = (example_of(objective, documents=rate)[1] for rate in (0, 0.02))
    plain = example_of(objective_of("gpt", 256, "masked_lm"))[1]
    rows = StackedRows.joined([StackedRows.of([row]) for row in (plain, whole, packed)])
    counts = count_rows(rows, range(3), 3)
    assert counts["tokens"].tolist() == [256] * 3
    assert counts["document_scores"].tolist() == [seen_in(row).sum() for row in (plain, whole, packed)]
    alone, together = (rows.pack(slice(count), 0, False).to("cpu").inputs for count in (1, 3))
    assert alone.private is None and alone.pattern and together.pattern is None and not together.private[0].any()

    settings = ["data.train=x", "out=y", "data.seq_len=256", f"objective.name={name}"]
    work = workload(config_of(read_settings("gpt-tiny", settings)))
    assert len(whole.inputs.ids) <= work.length <= 1.02 * len(whole.inputs.ids)
    assert work.targets == pytest.approx(len(whole.targets), rel=0.03)
    assert work.visible_share * work.length**2 == pytest.approx(counts["document_scores"][1], rel=0.03)


@pytest.mark.parametrize("family", ["t5", "xlnet"])
@pytest.mark.parametrize("name", BOTH)
def test_a_bias_by_index_is_refused(name, family):
    with pytest.raises(maskwork.UserError, match="cannot put two tokens at one position"):
        objective_of(family, 16, name)


def as_trained_in_blocks(models, family, folder):
    saved, stock = models(family)
    objective = {"objective": ObjectiveConfig(name="block_diffusion", block=3), "objective_parts": ("block_diffusion",)}
    export_model(replace(saved, training=saved.training.model_copy(update=objective)), folder)
    return stock, transformers.AutoTokenizer.from_pretrained(folder), saved.tokenizer.vocabulary


def test_evaluate_gives_the_bound_of_all_orders_within_each_block(models, tmp_path, cli):
    stock, tokenizer, vocabulary = as_trained_in_blocks(models, "bert", tmp_path / "model")
    text, eos = "the name of a class.", vocabulary.named["eos"]
    row, nats = np.array([*tokenizer(text).input_ids[:-1], eos, eos]), 0
    assert len(row) == 9
    for block in ([1, 2], [3, 4, 5], [6, 7, 8]):
        for order in itertools.permutations(block):
            for turn, place in enumerate(order):
                ids, places = row[: block[-1] + 1].copy(), np.arange(block[-1] + 1)
                ids[list(order[turn:])] = tokenizer.mask_token_id
                loss = -stock_logits(stock, ids, places, places // 3)[place].log_softmax(0)[row[place]].item()
                nats += loss / math.factorial(len(block)) * (row[place] != eos)
    (tmp_path / "text.jsonl").write_text((json.dumps({"text": text}) + "\n") * 128)
    options = ("--data", tmp_path / "text.jsonl", "data.seq_len=24", "--json")
    result = json.loads(cli("evaluate", "lm", tmp_path / "model", *options).out)
    assert (result["likelihood"], result["targets"]) == ("bound", 128 * 6)
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text), rel=0.02)


@pytest.mark.parametrize(("family", "passes"), [("llama", 3), ("modernbert", 2), ("gpt", 1)])
def test_generation_equals_a_plain_loop_with_and_without_the_cache(family, passes, models, tmp_path):
    stock, tokenizer, vocabulary = as_trained_in_blocks(models, family, tmp_path)
    prompts, expected = ["The for statement is used to iterate", "A", "", "A class"], []
    stop, opening = vocabulary.named["eos"], [tokenizer.cls_token_id] * (family == "modernbert")
    for prompt in prompts:
        ids = opening + tokenizer(prompt, add_special_tokens=False).input_ids
        start = len(ids)
        while len(ids) < start + 9:
            masks = list(range(len(ids), len(ids) // 3 * 3 + 3))
            ids += [tokenizer.mask_token_id] * len(masks)
            for left in range(passes, 0, -1):
                places = np.arange(len(ids))
                scores = stock_logits(stock, ids, places, places // 3).softmax(1)[:, : vocabulary.size].detach()
                scores[:, sorted(vocabulary.special - {stop})] = 0
                confidence, best = scores.max(1)
                masks.sort(key=lambda place: confidence[place])
                for _ in range(math.ceil(len(masks) / left)):
                    ids[masks[-1]] = int(best[masks[-1]])
                    masks.pop()
        expected.append(tokenizer.decode(list(itertools.takewhile(stop.__ne__, ids[start : start + 9]))))
    generate = functools.partial(maskwork.load(tmp_path).generate, prompts, max_new_tokens=9)
    options = {"diffusion_steps": 3 * passes} if passes < 3 else {}
    assert generate(**options) == generate(**options, cache=False) == expected
    sample = functools.partial(generate, temperature=1, diffusion_order="random")
    assert sample(seed=1) == sample(seed=1, rows=1) != sample(seed=2)
