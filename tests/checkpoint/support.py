"""Reading and editing saved models."""

import json

from safetensors.torch import load_file, save_file

from maskwork.checkpoint.weights import read_whole
from maskwork.runs.models import open_model


def weights_of(model):
    saved = open_model(model)
    return {name: read_whole(saved.weights, spec) for name, spec in saved.specs.items()}


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "edited.safetensors")
    (folder / "edited.safetensors").replace(folder / "model.safetensors")
