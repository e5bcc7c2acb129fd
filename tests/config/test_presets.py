import math

import pytest

from maskwork.config import preset_names, read_settings
from maskwork.models import build_model
from maskwork.objectives.estimates import expected_targets
from maskwork.training.resolve import resolve_settings, with_expected_vocabulary

# The vocabulary and the parameters of the released model of each name, in millions, without a pretraining head
# that has weights of its own (but for T5 1.1 and Llama, whose figures count it).
PUBLISHED = {
    "bert-base": (30522, 109.5),
    "bert-large": (30522, 335.1),
    "unilm-base": (28996, 108.3),
    "unilm-large": (28996, 333.6),
    "xlnet-base": (32000, 116.7),
    "xlnet-large": (32000, 360.3),
    "gpt-small": (50257, 124.4),
    "gpt-medium": (50257, 354.8),
    "gpt-large": (50257, 774.0),
    "gpt-xl": (50257, 1557.6),
    "t5-small": (32128, 60.5),
    "t5-base": (32128, 222.9),
    "t5-large": (32128, 737.7),
    "t5-3b": (32128, 2851.6),
    "t5-11b": (32128, 11307.3),
    "t5-v1.1-small": (32128, 77.0),
    "t5-v1.1-base": (32128, 247.6),
    "t5-v1.1-large": (32128, 783.2),
    "elmo-original": (793471, 93.6),
    "modernbert-base": (50368, 149.0),
    "modernbert-large": (50368, 394.8),
    "smollm2-135m": (49152, 134.5),
    "llama-1b": (128256, 1235.8),
    "llama-8b": (128256, 8030.3),
}
OUR_OWN = [name for name in preset_names() if name.endswith(("-tiny", "-tiny-phased", "-mini", "quickstart"))]


def resolved(name, *overrides):
    settings, _ = resolve_settings(read_settings(name, ["data.train=x", "out=y", *overrides]))
    return with_expected_vocabulary(settings)


@pytest.mark.parametrize("name", [name for name in preset_names() if name not in OUR_OWN])
def test_a_preset_has_the_published_size(name):
    vocabulary, millions = PUBLISHED[name.removesuffix("-phased")]
    specs = build_model(resolved(name, f"model.vocab_size={vocabulary}").model).params.specs
    counted = [
        spec for key, spec in specs.items() if not key.startswith("head.") or name.startswith(("t5-v1.1", "llama"))
    ]
    assert sum(math.prod(spec.shape) for spec in counted) / 1e6 == pytest.approx(millions, abs=0.06)


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_builds_at_another_length(name):
    config = resolved(name, "data.seq_len=48")
    assert build_model(config.model).head
    assert 0 < expected_targets(config) <= 48
