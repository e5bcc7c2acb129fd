"""Triton's kernels against the reference. `test_triton.py` runs this file under the interpreter.

The interpreter's bf16 products are wrong, so that type is only compiled.
"""

import itertools
from dataclasses import replace

import pytest
import torch

from maskwork.ops import VocabShard
from maskwork.ops.cases import Case, Cases, disagreement
from maskwork.ops.reference.activation import ACTIVATIONS
from maskwork.ops.triton import Backend

TYPES = [torch.float32, torch.float16]


def agree(case):
    assert disagreement(getattr(Backend(torch.device("cpu")), case.op), case) is None


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("terms", ["none", "offset", "relative", "segments"])
@pytest.mark.parametrize(
    ("queries", "keys", "size", "pattern", "p"),
    [
        (1, 1, 16, "full", 0.2),
        (37, 71, 24, "mixed", 0.2),
        (67, 99, 64, "causal", 0.0),
        (70, 70, 32, "packed", 0.2),
        (9, 67, 128, "mixed", 0.2),
    ],
)
def test_attention(queries, keys, size, pattern, p, terms, dtype):
    agree(
        Cases(dtype=dtype).attention(2, queries, keys, 2 if size == 24 else 1, size, terms=terms, pattern=pattern, p=p)
    )


def test_more_queries_than_keys():
    agree(Cases().attention(1, 70, 5, 1, terms="none", pattern="mixed"))


@pytest.mark.parametrize("pattern", ["full", "causal"])
def test_plain_attention_goes_to_torch(pattern):
    arguments = Cases().attention(2, 33, 33, pattern=pattern, p=0).arguments
    agree(Case("attention", arguments | {"visibility": replace(arguments["visibility"], pattern=pattern)}))


@pytest.mark.parametrize("dtype", TYPES)
def test_rows(dtype, monkeypatch):
    monkeypatch.setattr("maskwork.ops.triton.rows.PROGRAMS", 3)
    cases = Cases(dtype=dtype)
    agree(cases.dropout(7, 33))
    for p, rms, bias in itertools.product((0, 0.2), (False, True), (False, True)):
        agree(cases.dropout_add(7, 33, p=p, bias=bias))
        agree(cases.norm(7, 33, rms=rms, bias=bias))
        agree(cases.dropout_add_norm(7, 33, p=p, rms=rms, bias=bias, norm_bias=bias))
    for kind, p, gate in itertools.product(ACTIVATIONS, (0, 0.2), (False, True)):
        agree(cases.activation(5, 1031, kind=kind, p=p, bias=not gate, gate=gate))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("vocabulary", [5, 2500])
def test_loss(vocabulary, dtype):
    agree(Cases(dtype=dtype).linear_cross_entropy(7, 16, vocabulary, label_smoothing=0.1, z_loss=0.01))
    padded = VocabShard(0, vocabulary - 1, None)
    agree(Cases(dtype=dtype).linear_cross_entropy(7, 16, vocabulary, vocab=padded, label_smoothing=0.1, unsmoothed=2))
