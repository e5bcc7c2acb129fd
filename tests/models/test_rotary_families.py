"""ModernBERT and Llama in one process: windows, rotary positions, the cache, and what they cost."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from maskwork.batch import Example, Tokens
from maskwork.config import DecodingConfig
from maskwork.errors import UserError
from maskwork.inference.generation import Generator
from maskwork.inference.runner import Runner
from maskwork.models import build_model
from maskwork.models.layers.cost import Workload
from tests.models.support import loaded, random_model
from tests.models.test_visibility import changed, moved

PLACES = np.arange(14)


def predictor(family, **settings):
    return Runner.of(loaded(random_model(family, vocab_size=4000, **settings)), torch.device("cpu"))


def row(causal, targets=PLACES, **fields):
    return Example(Tokens(PLACES + 9, rank=PLACES if causal else 0, **fields), targets, np.zeros_like(targets))


@pytest.mark.parametrize(
    ("family", "settings", "behind", "ahead"),
    [
        ("modernbert", {"layers": 1, "window": 4, "global_layers": []}, 2, 2),
        ("modernbert", {"layers": 2, "window": 4, "global_layers": []}, 4, 4),
        ("modernbert", {"layers": 2, "window": 4}, 14, 14),
        ("llama", {"layers": 1, "window": 4, "kv_heads": 2}, 3, 0),
        ("llama", {"layers": 2, "window": 4, "global_layers": [1]}, 14, 0),
        ("llama", {"layers": 1, "window": 4, "causal": False}, 3, 3),
    ],
)
def test_a_token_moves_exactly_the_predictions_within_reach(family, settings, behind, ahead):
    example = row(causal=not ahead, targets=np.array([0, 3, 7, 13]))
    variants = [replace(example, inputs=changed(example.inputs, token)) for token in PLACES]
    assert moved(predictor(family, **settings), example, variants) == [
        [-behind <= token - target <= ahead for target in example.targets] for token in PLACES
    ]


@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_only_the_distances_between_positions_count(family):
    predict, causal = predictor(family, window=6, kv_heads=1), family == "llama"
    plain, shifted, spread = (predict([row(causal, position=x)]) for x in (PLACES, PLACES + 100, 2 * PLACES))
    torch.testing.assert_close(shifted, plain, atol=1e-4, rtol=1e-4)
    assert (spread - plain).abs().max() > 0.05


@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_layers_take_up_another_base_as_if_built_with_it(family):
    predict, built = predictor(family, window=6), predictor(family, window=6, rope_base=30)
    before = predict([row(False)])
    for layer in predict.model.layers:
        layer.reconfigure(built.model.config)
    assert torch.equal(predict([row(False)]), built([row(False)])) and not torch.equal(before, built([row(False)]))


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_padding_is_not_pooled(pooling):
    predict = predictor("modernbert", head="classify", labels=("a", "b"), pooling=pooling)
    short, long = (Example(Tokens(np.arange(size)), np.array([0]), np.array([0])) for size in (5, 12))
    torch.testing.assert_close(predict([short, long])[:1], predict([short]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_neither_the_cache_nor_the_batch_changes_an_output_beyond_the_window(beams, corpus):
    saved = random_model("llama", corpus, window=5, global_layers=[1], kv_heads=2, qk_norm=True, tied=False)
    predict = Runner.of(loaded(saved), torch.device("cpu"))
    generator = Generator(saved.config, saved.tokenizer, DecodingConfig(beams=beams, max_new_tokens=9))
    prompts = [np.arange(300, 300 + size) for size in (1, 4, 11)]
    together = generator.generate(predict, prompts)
    alone = [replace(generator, cached=False).generate(predict, [prompt])[0] for prompt in prompts]
    assert len(set(together)) == 3 and together == alone


def test_the_cost_counts_the_weights_and_the_scores_within_the_window():
    config = random_model("modernbert", layers=3, kv_heads=2, window=8).config
    block = build_model(config).layers[2]
    weights = sum(parameter.numel() for parameter in block.parameters() if parameter.dim() == 2)
    scores = sum(abs(query - key) <= 4 for query in range(50) for key in range(50))
    assert block.cost(Workload(50, 7)).flops == pytest.approx(2 * 50 * weights + 4 * scores * config.width)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_heads": 3}, "4 heads cannot share 3 key-value heads"),
        ({"head_size": 7}, "must be even, not 7"),
        ({"global_layers": [3]}, "names layer 3, but the layers are 0 to 2"),
        ({"pooling": "mean"}, "applies to modernbert and eurobert, not to llama"),
    ],
)
def test_a_shape_that_cannot_be_built_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        random_model("llama", **settings)
