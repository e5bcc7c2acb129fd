import numpy as np
import torch

from maskwork.batch import Example, Tokens
from maskwork.collation import collate
from maskwork.models import ForwardContext
from maskwork.models.families import xlnet
from tests.models.support import loaded, random_model


def test_position_vectors_that_were_made_in_inference_mode_serve_for_training(monkeypatch):
    model, ids = loaded(random_model("xlnet", layers=1, clamp_distance=7919)), np.arange(9, 20)
    examples = [Example(Tokens(ids, rank=ids), np.array([4, 7]), ids[[4, 7]])]
    tables, cached = [], xlnet._plain_sinusoids  # No other test has made those of that distance.
    monkeypatch.setattr(xlnet, "_plain_sinusoids", lambda *key: tables.append(cached(*key)) or tables[-1])
    with torch.inference_mode():
        model.predict(ForwardContext(collate(examples, 0)))
    model.requires_grad_()(ForwardContext(collate(examples, 0), training=True)).total.backward()
    assert len(tables) == 2 and tables[0] is tables[1]
    assert model.layers[1].sublayers[0].branch.schemes[0].position_proj.weight.grad.any()
