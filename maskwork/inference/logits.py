"""What a model's head gives for a text or a pair of texts."""

from collections.abc import Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from maskwork.errors import UserError
from maskwork.inference.runner import Runner
from maskwork.rows import RowFormat


def logits_of(runner: Runner, rows: RowFormat, inputs: Sequence[Sequence[str]], name: str) -> list[Tensor]:
    """For each input: [classes] from a classifier, and [tokens, 2] or [tokens, vocabulary] from the other heads."""
    head = runner.model.config.head
    if head not in ("lm", "classify", "qa"):
        raise UserError(f"Logits need a language, classifying or plain span head, but {name} has '{head}'.")
    encoded = iter(rows.encode(list(chain.from_iterable(inputs))))
    by_input = [
        rows.to_predict(*texts) if head == "lm" else [rows.to_classify(*texts)]
        for texts in (list(islice(encoded, len(each))) for each in inputs)
    ]
    for index, examples in enumerate(by_input):
        rows.check_fits(examples[0].inputs, f"texts[{index}]")
    outputs = iter(runner.predictions(list(chain.from_iterable(by_input)), lambda _, values: values.clone()))
    joined = (torch.cat(list(islice(outputs, len(own)))) if len(own) > 1 else next(outputs) for own in by_input)
    return [values[0] if head == "classify" else values.T.contiguous() if head == "qa" else values for values in joined]
