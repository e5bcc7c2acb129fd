"""A model's vectors for sentences: each layer's at each token, or the last layer's pooled into one."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from maskwork.batch import Example, Tokens
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.data_pipeline.readers import Record
from maskwork.errors import UserError, did_you_mean
from maskwork.inference.predictor import Predictor, progress_of
from maskwork.inference.template import apply_template, check_fits, word_row
from maskwork.io.files import make_folder, refuse_to_overwrite
from maskwork.io.hdf5 import write_hdf5
from maskwork.models.layers.block import Block
from maskwork.models.memory import RecurrentMemory

_NO_TARGET = np.zeros(0, np.int64)
_POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda tokens: tokens.mean(0),
    "first": lambda tokens: tokens[0].clone(),
    "last": lambda tokens: tokens[-1].clone(),
}


class Sentences:
    """Lines of text as a model's rows. A line that the model cannot take is refused before any is computed."""

    def __init__(self, saved: SavedModel, lines: Sequence[Record], pool: str | None) -> None:
        if pool is not None and pool not in _POOLS:
            raise UserError(f"There is no pooling '{pool}'. {did_you_mean(str(pool), _POOLS)}")
        if pool == "first" and saved.config.causal:
            raise UserError(f"In {saved.name} the first token sees no other. Pool by `mean` or by `last`.")
        self.pool = pool
        self.examples, self.tokens = zip(*(_encode(saved, line) for line in lines), strict=True)
        if pool and [] in self.tokens:
            raise lines[self.tokens.index([])].bad("it has no words to pool.")

    def vectors(self, predictor: Predictor, rows: int = 32, carry_state: bool = False) -> Iterator[tuple[int, Tensor]]:
        """Each line's number with its [layers + 1, tokens, width], or pooled with its [width], in any order."""
        order, memory = sorted(range(len(self.tokens)), key=lambda line: len(self.tokens[line])), None
        if carry_state:
            memory = RecurrentMemory(predictor.model.memory_shapes, range(1), predictor.device, predictor.dtype)
            order, rows = sorted(order), 1
        first = 1 if predictor.model.config.rows.predicts_words else 0  # The marks around words are left out.
        with progress_of(predictor.activity, len(order), rows) as progress:
            for start in range(0, len(order), rows):
                batch = order[start : start + rows]
                states = _hidden_states(predictor, [self.examples[line] for line in batch], memory)
                layers = predictor.checked(states[-1:] if self.pool else states).float().cpu()
                for row, line in enumerate(batch):
                    own = layers[:, row, first : first + len(self.tokens[line])]
                    yield line, _POOLS[self.pool](own[0]) if self.pool else own.clone()
                progress.advance(len(batch))


def write_embeddings(sentences: Sentences, predictor: Predictor, out: Path, carry_state: bool = False) -> None:
    """A .npy file has a row for each line. In HDF5, line N is the dataset "N", whose attribute names the tokens."""
    if out.suffix == ".npy" and not sentences.pool:
        raise UserError(f"{out} can hold only one vector for each line. Add --pool, or name an .hdf5 file.")
    refuse_to_overwrite(out)
    make_folder(out.absolute().parent)
    partial, vectors = out.with_name(f".{out.name}.partial"), sentences.vectors(predictor, carry_state=carry_state)
    try:
        if out.suffix == ".npy":
            with partial.open("wb") as array:
                np.save(array, torch.stack(in_order(vectors)).numpy())
        else:
            tokens = sentences.tokens
            write_hdf5(partial, ((str(n), values.numpy(), {"tokens": json.dumps(tokens[n])}) for n, values in vectors))
        partial.replace(out)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def in_order(vectors: Iterator[tuple[int, Tensor]]) -> list[Tensor]:
    return [values for _, values in sorted(vectors, key=lambda numbered: numbered[0])]


def _encode(saved: SavedModel, line: Record) -> tuple[Example, list[str]]:
    """A line's row, and the names of its tokens."""
    config = saved.config
    if config.rows.predicts_words:
        words = line.values.split()
        spelled = word_row(config, [word.encode() for word in words])
        return Example(spelled, _NO_TARGET, _NO_TARGET, history=1), words
    tokenizer, vocabulary = saved.bundle.tokenizer, saved.bundle.vocabulary
    tokens = apply_template(config, vocabulary, np.array(tokenizer.encode(line.values).ids, np.int64)).tokens
    decoder = Tokens(np.zeros(1, np.int64)) if config.rows.has_decoder else None
    check_fits(config, tokens, line.place)
    names = [str(tokenizer.id_to_token(token)) for token in tokens.ids]
    return Example(tokens, _NO_TARGET, _NO_TARGET, decoder=decoder), names


def _hidden_states(predictor: Predictor, examples: list[Example], memory: RecurrentMemory | None) -> Tensor:
    """The output of the embedding and of each block, [layers + 1, rows, tokens, width]; no decoder's.

    As in transformers, the last one is taken after the stack's final norm, if it has one.
    """
    ctx = predictor.forward_context(examples, memory=memory)
    model = predictor.model
    if model.config.rows.predicts_words:
        layers = model.predict(ctx)
        if memory:
            memory.commit()
        return layers
    outputs: list[Tensor] = []
    for layer, states in model.trace(ctx):
        if outputs and not isinstance(layer, Block):  # The norm that ends an encoder.
            outputs[-1] = states.hidden
            break
        outputs.append(states.hidden)
    else:
        outputs[-1] = model.head.predict(states, ctx).flatten(0, 1) if model.head else outputs[-1]
    return torch.stack(outputs).view(len(outputs), *ctx.batch.inputs.ids.shape, -1)
