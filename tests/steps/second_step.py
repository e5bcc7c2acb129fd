"""A run's second step of plain SGD, as exports show it, for comparison with what transformers computes from them."""

from itertools import islice

import numpy as np
import torch

from maskwork.config import read_settings
from tests.recipes import prepared

SGD = (
    "optimizer.name=sgd optimizer.lr=0.1 optimizer.clip=1e6 optimizer.warmup=0 optimizer.schedule=constant "
    "optimizer.weight_decay=0 model.dropout=0 train.steps=2 train.valid_every=2 phases=[] batch.micro_size=4 "
    "optimizer.lr_scale.embedding=1 optimizer.lr_scale.vectors=1"
).split()


def ok(ended):
    assert ended.status == 0, ended.err
    return ended


def second_batch(arguments):
    _, preset, *overrides = arguments
    _, inputs = prepared(read_settings(preset, overrides))
    return next(islice(inputs.loaders.train.batches(range(12)), 1, None)).examples


def by_document(model, example, ids=None):
    """The logits at each of a row's tokens. The model is given one document at a time."""
    ids = torch.as_tensor(example.inputs.ids if ids is None else ids).long()
    document = np.broadcast_to(example.inputs.document, ids.shape)
    return torch.cat([model(ids[None, document == each]).logits[0] for each in dict.fromkeys(document.tolist())])


def assert_stepped(before, after):
    """That `after` is `before` less a tenth of its gradients."""
    largest = max(parameter.grad.abs().max() for parameter in before.parameters())
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        torch.testing.assert_close(10 * (old - new), old.grad, rtol=0, atol=1e-4 * largest, msg=name)
