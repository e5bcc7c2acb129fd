"""The FLOPs behind the utilisation metric, against those that torch counts for each document alone."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from maskwork.batch import Example, Tokens
from maskwork.collation import StackedRows, count_rows
from maskwork.config import read_settings
from maskwork.models import build_model
from maskwork.steps import Step
from tests.recipes import settings_of

SHAPE = ("model.layers=2", "model.width=32", "model.heads=2", "model.ffn=64", "data.seq_len=256")


def packed(lengths):
    tokens = np.arange(sum(lengths))
    return Example(Tokens(0 * tokens, tokens, np.repeat(np.arange(len(lengths)), lengths)), tokens, 0 * tokens)


@pytest.mark.parametrize("rows", [[[256], [256]], [[8, 200, 48], [64] * 4], [[256], [10, 30]]])
def test_only_real_tokens_and_the_scores_within_documents_count(rows):
    from transformers import GPT2Config, GPT2LMHeadModel

    settings = settings_of(read_settings("gpt-tiny", ["data.train=x", "out=y", *SHAPE]))
    counts = count_rows(StackedRows.of(list(map(packed, rows))), [0, 0], 1)
    ours = Step(build_model(settings.model.changed(vocab_size=64))).flops(counts, len(rows))

    shape = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_inner": 64, "bos_token_id": 0, "eos_token_id": 0}
    peer = GPT2LMHeadModel(GPT2Config(vocab_size=64, attn_implementation="eager", **shape))
    with FlopCounterMode(display=False) as counter:
        for length in np.concatenate(rows):
            peer(torch.zeros(1, length, dtype=torch.int64))
    flops = counter.get_flop_counts()["Global"]
    # The peer computes the masked half of causal attention too.
    assert ours == pytest.approx(3 * (sum(flops.values()) - flops[torch.ops.aten.bmm] / 2))
