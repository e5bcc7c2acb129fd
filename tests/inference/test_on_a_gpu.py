"""Inference on the simulated device: its graphs, and how often the host waits."""

from functools import partial
from unittest import mock

import pytest
import torch

from maskwork.config import DecodingConfig
from maskwork.errors import UserError
from maskwork.inference.generation import Generator
from maskwork.inference.loading import load_runner, rows_of
from maskwork.inference.runner import DecodingGraphs
from maskwork.models.cache import KeyValueCache
from tests.models.support import random_model
from tests.simulated_cuda import report
from tests.simulated_cuda.checks.support import run_clean

PROMPTS = ["The for statement", "A", "A much longer prompt, so that the others need padding."]
SHAPES = {"llama": {"window": 4, "kv_heads": 2}}


def writer(family, corpus, search):
    saved = random_model(family, corpus, layers=2, **SHAPES.get(family, {}))
    generator = Generator(saved.config, saved.tokenizer, DecodingConfig(max_new_tokens=20, **search))

    def write(device, graphs=None, cached=True):
        runner = load_runner(saved, torch.device(device), backend="reference", graphs=graphs or DecodingGraphs())
        with report.section("write") as counts:
            return generator.generate(runner, rows_of(saved).encode(PROMPTS)), counts

    return write


def decodes(family, corpus, search, rank):
    write, graphs = writer(family, corpus, search), DecodingGraphs("on")
    outputs, counts = write("cuda", graphs)
    assert any(outputs) and outputs == write("cpu")[0]
    assert counts.launches["graph"] >= 18
    if "beams" not in search:  # The trial's verdict, and the tokens after 16 steps and at the end.
        assert sum(count for line, count in counts.host_waits.items() if "cuda_graphs" not in line) == 3


@pytest.mark.parametrize(
    ("family", "search"),
    [
        ("llama", {}),
        ("t5", {"beams": 3, "no_repeat_ngram": 2}),
        pytest.param("gpt", {"temperature": 1.0, "top_p": 0.9}, marks=pytest.mark.slow),
        pytest.param("unilm", {"beams": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_graph_writes_what_a_cpu_writes(family, search, corpus):
    run_clean(partial(decodes, family, corpus, search))


def with_a_frozen_slot(corpus, rank):
    write, reasons, extend = writer("gpt", corpus, {}), {}, KeyValueCache.extend

    def from_a_python_number(cache, name, new):
        cache.start.fill_(cache.length)
        return extend(cache, name, new)

    expected, _ = write("cpu")
    with mock.patch.object(KeyValueCache, "extend", from_a_python_number):
        assert write("cuda", DecodingGraphs("auto", reasons.update))[0] == expected
        assert "differ from the plain ones" in reasons["decoding graphs"]
        with pytest.raises(UserError, match=r"train\.graphs is on"):
            write("cuda", DecodingGraphs("on"))


def test_a_graph_that_differs_gives_way_unless_it_is_forced(corpus):
    run_clean(partial(with_a_frozen_slot, corpus))


def scores(corpus, rank):
    saved = random_model("bert", corpus, layers=1)
    rows, runner = rows_of(saved), load_runner(saved, torch.device("cuda"), backend="reference", rows=2)
    examples = [rows.to_score(text, 0) for text in rows.encode(PROMPTS * 2)]
    with report.section("score") as counts:
        runner.losses(examples)
    assert counts.host_waits.total() == 3


def test_the_host_waits_once_for_each_pass(corpus):
    run_clean(partial(scores, corpus))
