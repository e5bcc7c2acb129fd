"""Each layer's vectors for a file of sentences."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from maskwork.batch import Example, Tokens
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.data_pipeline.readers import Record
from maskwork.errors import require
from maskwork.inference.predictor import Predictor
from maskwork.inference.template import apply_template, word_row
from maskwork.io.files import make_folder, refuse_to_overwrite
from maskwork.models.cache import RecurrentMemory
from maskwork.models.layers.block import Block

_ROWS = 32
_NO_TARGET = np.zeros(0, np.int64)


def write_embeddings(
    saved: SavedModel, predictor: Predictor, lines: Sequence[Record], out: Path, carry_state: bool = False
) -> None:
    """Dataset "N" is [layers + 1, tokens, width] for line N, counted from 0. Its attribute names the tokens."""
    refuse_to_overwrite(out)
    make_folder(out.absolute().parent)
    encoded = [_encode(saved, line) for line in lines]
    partial = out.with_name(f".{out.name}.partial")
    memory, size = None, _ROWS
    if carry_state:
        memory, size = RecurrentMemory(predictor.model.memory_shapes, range(1), predictor.device, predictor.dtype), 1
    first = 1 if saved.config.traits.reads_words else 0  # The marks around a sentence of words are left out.
    try:
        with require("h5py", extra="elmo", purpose="maskwork embed").File(partial, "w") as file:
            for start in range(0, len(lines), size):
                batch = encoded[start : start + size]
                states = _hidden_states(predictor, [example for example, _ in batch], memory)
                layers = predictor.checked(states).float().cpu().numpy()
                for row, (_, tokens) in enumerate(batch):
                    dataset = file.create_dataset(str(start + row), data=layers[:, row, first : first + len(tokens)])
                    dataset.attrs["tokens"] = json.dumps(tokens)
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


def _encode(saved: SavedModel, line: Record) -> tuple[Example, list[str]]:
    """A line's row, and the names of its tokens."""
    config = saved.config
    if config.traits.reads_words:
        words = line.values.split()
        spelled = word_row(config, [word.encode() for word in words])
        return Example(spelled, _NO_TARGET, _NO_TARGET, history=1), words
    tokenizer, vocabulary = saved.bundle.tokenizer, saved.bundle.vocabulary
    tokens = apply_template(config, vocabulary, np.array(tokenizer.encode(line.values).ids, np.int64)).tokens
    decoder = Tokens(np.zeros(1, np.int64)) if config.traits.encoder_decoder else None
    if config.positions and len(tokens.ids) > config.positions:
        raise line.bad(f"it has {len(tokens.ids)} tokens, and the model only {config.positions} positions. Split it.")
    names = [str(tokenizer.id_to_token(token)) for token in tokens.ids]
    return Example(tokens, _NO_TARGET, _NO_TARGET, decoder=decoder), names


def _hidden_states(predictor: Predictor, examples: list[Example], memory: RecurrentMemory | None) -> Tensor:
    """The output of the embedding and of each block, [layers + 1, rows, tokens, width]; no decoder's.

    As in transformers, the last one is taken after the stack's final norm, if it has one.
    """
    ctx = predictor.forward_context(examples, memory=memory)
    model = predictor.model
    if model.config.traits.reads_words:
        layers = model.predict(ctx)
        if memory:
            memory.commit()
        return layers
    outputs: list[Tensor] = []
    for layer, states in model.trace(ctx):
        if outputs and not isinstance(layer, Block):  # The norm that ends an encoder.
            outputs[-1] = states.encoder
            break
        outputs.append(states.encoder)
    else:
        outputs[-1] = model.head.predict(states, ctx).flatten(0, 1) if model.head else outputs[-1]
    return torch.stack(outputs).view(len(outputs), *ctx.batch.inputs.ids.shape, -1)
