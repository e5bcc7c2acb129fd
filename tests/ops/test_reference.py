"""The reference against torch's own functions."""

import pytest
import torch
import torch.nn.functional as F

from maskwork import ops
from maskwork.ops import cpu, reference, triton
from maskwork.ops.cases import Cases, disagreement
from maskwork.ops.reference.activation import ACTIVATIONS


def test_attention_is_torchs_under_the_dense_mask():
    def oracle(q, k, v, visibility, scale, terms, drop):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, visibility.dense()[:, None], scale=scale).transpose(1, 2)

    for pattern in ("full", "causal", "packed", "mixed"):
        case = Cases().attention(pattern=pattern, p=0)
        assert disagreement(reference.attention, case, oracle) is None
    blind = ~case.arguments["visibility"].dense().any(2)
    assert blind.any() and not case.call(reference.attention)[0][blind].any()


@pytest.mark.parametrize(("pattern", "offsets"), [("full", (-3, 3)), ("causal", (-3, 0))])
def test_grouped_heads_in_a_window_are_torchs_under_a_band(pattern, offsets):
    def oracle(q, k, v, visibility, scale, terms, drop):
        band = torch.ones(20, 20, dtype=torch.bool).triu(offsets[0]).tril(offsets[1])
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, band, scale=scale, enable_gqa=True).transpose(1, 2)

    case = Cases().attention(2, 20, 20, 6, pattern=pattern, p=0, group=3, radius=3)
    assert disagreement(reference.attention, case, oracle) is None


def test_a_rotation_is_a_product_of_complex_numbers_after_torchs_rms_norm():
    def turned(x, rotation, weight, eps):
        angles = (rotation.position[:, :, None] * rotation.frequencies)[:, :, None]
        points = torch.complex(*F.rms_norm(x, weight.shape, weight, eps).chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat((points.real, points.imag), -1)

    def oracle(q, k, v, query_rotation, key_rotation, q_weight, k_weight, eps):
        return turned(q, query_rotation, q_weight, eps), turned(k, key_rotation, k_weight, eps), v

    assert disagreement(reference.rotary, Cases().rotary(heads=4, group=2, norm=True, queries=5), oracle) is None


def test_dropout_has_its_rate_and_no_pattern():
    ids = ops.dropout_ids(torch.arange(8)[:, None], torch.arange(256)).flatten()
    keep, other = (
        ops.Dropout(0.1, torch.tensor(ops.dropout_key(0, step, "site")), ids).keep_channels(512).float()
        for step in (1, 2)
    )
    assert keep.mean().item() == pytest.approx(0.9, abs=2e-3)
    for a, b in ((keep[1:], keep[:-1]), (keep[:, 1:], keep[:, :-1]), (keep, other)):
        assert abs(torch.corrcoef(torch.stack((a.flatten(), b.flatten())))[0, 1]) < 5e-3
    share = ops.Dropout(0.1, torch.tensor(ops.dropout_key(0, 1, "site")), ids[100:], offset=128).keep_channels(64)
    assert torch.equal(share.float(), keep[100:, 128:192])


def test_an_unknown_activation_raises_in_every_back_end():
    x = torch.ones(2, 3)
    for backend in (reference, cpu.Backend(x.device), triton.Backend(torch.device("meta"))):
        with pytest.raises(ValueError, match=r"Unknown activation 'mish'\. Choose from: relu, gelu, gelu_tanh"):
            backend.activation(x, None, "mish")


def test_an_activation_that_only_the_reference_has_is_not_taken_for_another(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "mish", F.mish)
    x = torch.ones(2, 3)
    assert torch.equal(reference.activation(x, None, "mish"), F.mish(x))
    for backend in (cpu.Backend(x.device), triton.Backend(torch.device("meta"))):
        with pytest.raises((AttributeError, KeyError), match="mish"):
            backend.activation(x, None, "mish")
