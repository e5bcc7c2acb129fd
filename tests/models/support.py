from dataclasses import replace

import torch

from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import InitialWeights, fill_model
from maskwork.config import ModelSettings
from maskwork.models import build_model, resolve_model


class NoisyWeights(InitialWeights):
    """Biases and norms too are random, so that none can be lost or swapped unseen."""

    def __init__(self, specs):
        super().__init__({name: replace(spec, std=max(spec.std, 0.15)) for name, spec in specs.items()}, 0)


def random_model(family, folder=None, length=32, **settings):
    shape = {"layers": 3, "width": 32, "heads": 4, "ffn": 40, "vocab_size": 601}
    config = resolve_model(ModelSettings(family=family, **shape | settings), length)
    specs = build_model(config).params.specs
    return SavedModel(family, config, specs, NoisyWeights(specs), folder)


def loaded(saved):
    return fill_model(build_model(saved.config), saved.weights, torch.device("cpu"))
