"""A model's vectors for sentences: each layer's at each token, or the last layer's pooled into one."""

import functools
import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.batch import Integers
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config.methods.embedder import ContrastiveSettings
from maskwork.data_pipeline.readers import Record
from maskwork.errors import UserError, did_you_mean
from maskwork.inference.loading import rows_of
from maskwork.inference.passes import Examples
from maskwork.inference.runner import Runner
from maskwork.io.files import make_folder, refuse_to_overwrite
from maskwork.io.hdf5 import write_hdf5
from maskwork.models import ForwardContext, Model, get_model_spec
from maskwork.models.layers.block import Block
from maskwork.models.memory import RecurrentMemory
from maskwork.objectives import ObjectiveContext
from maskwork.objectives.contrastive import Contrastive, SentenceModel
from maskwork.steps.contrastive import pooled

logger = logging.getLogger(__name__)

_POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda tokens: tokens.mean(0),
    "first": lambda tokens: tokens[0].clone(),
    "last": lambda tokens: tokens[-1].clone(),
}
_PROMPTS = ("query", "document")


def text_vectors(runner: Runner, objective: Contrastive, texts: Sequence[Integers], prompt: str) -> Tensor:
    """An embedder's [texts, width], pooled as in its training and not yet normalised. The texts begin with `prompt`."""
    assert objective.settings.pooling
    alone = objective.for_source((prompt, prompt), 1)
    lengths = [max(1, min(len(text) + alone.special_tokens, alone.length)) for text in texts]
    examples = Examples(lengths, lambda number: alone.row([texts[number]]))
    runner = replace(runner, packs=runner.packs and not alone.rows.has_decoder)  # It packs targets as a decoder's.
    readout = functools.partial(pooled, pooling=objective.settings.pooling)
    return torch.from_numpy(np.stack(runner.predictions(examples, lambda _, own: own[0].numpy().copy(), readout)))


def own_pool(saved: SavedModel) -> str | None:
    """The pooling that a model takes if its user names none: an embedder's own. Other models have none."""
    return "model" if saved.sentence_model else None


def sentences_of(
    saved: SavedModel, lines: Sequence[Record], pool: str | None, prompt: str | None = None
) -> "Sentences | EmbedderInputs":
    """`pool` may also be "model", for an embedder's own vectors. `prompt` names one of its prompts."""
    if not (prompt or pool == "model"):
        return Sentences(saved, lines, pool)
    if not (own := saved.sentence_model):
        raise UserError(
            f"{saved.name} is no embedder: it has no prompts, and no pooling of its own. Pool by mean, first or last."
        )
    if prompt and prompt not in _PROMPTS:
        raise UserError(f"There is no prompt '{prompt}'. {did_you_mean(str(prompt), _PROMPTS)}")
    text = own.embedder.prompts[_PROMPTS.index(prompt)] if prompt else own.default_prompt
    lines = [line._replace(values=text + line.values) for line in lines]
    return EmbedderInputs(saved, own, lines, text) if pool == "model" else Sentences(saved, lines, pool)


class EmbedderInputs:
    """Lines of text for an embedder, which cuts, pools and normalises them as sentence-transformers does."""

    pool = "model"

    def __init__(self, saved: SavedModel, own: SentenceModel, lines: Sequence[Record], prompt: str) -> None:
        own.check_supported(saved.name, "pool by mean, first or last")
        length = min(own.max_length or saved.longest_row, saved.config.max_positions or sys.maxsize)
        context = ObjectiveContext(length, saved.tokenizer.vocabulary, saved.config)
        self._objective = objective = Contrastive(context, ContrastiveSettings(**own.embedder.model_dump()))
        self._texts = objective.rows.encode([line.values for line in lines])
        self._prompt, self._normalises = prompt, own.normalises
        if cut := sum(len(text) + objective.special_tokens > length for text in self._texts):
            logger.warning(f"{cut:,} of {len(lines):,} texts are cut to the {length:,} tokens that {saved.name} takes.")

    def vectors(self, runner: Runner, carry_state: bool = False) -> Iterator[tuple[int, Tensor]]:
        vectors = text_vectors(runner, self._objective, self._texts, self._prompt)
        return enumerate(F.normalize(vectors) if self._normalises else vectors)

    def attributes(self, number: int) -> dict[str, str]:
        return {}


class Sentences:
    """Lines of text as a model's rows. A line that the model cannot take is refused before any is computed."""

    def __init__(self, saved: SavedModel, lines: Sequence[Record], pool: str | None) -> None:
        if pool is not None and pool not in _POOLS:
            raise UserError(f"There is no pooling '{pool}'. {did_you_mean(str(pool), [*_POOLS, 'model'])}")
        if pool == "first" and saved.config.is_causal:
            raise UserError(f"In {saved.name} the first token sees no other. Pool by `mean` or by `last`.")
        rows = rows_of(saved)
        self.pool, self.rows = pool, rows.to_embed([line.values for line in lines])
        for line, row in zip(lines, self.rows, strict=True):
            rows.check_fits(row.example.inputs, line.place)
            if pool and row.span.start == row.span.stop:
                raise line.bad("it has no words to pool.")

    def vectors(self, runner: Runner, carry_state: bool = False) -> Iterator[tuple[int, Tensor]]:
        """Each line's number with its [layers + 1, tokens, width], or pooled with its [width], in any order."""
        examples, memory = Examples.of([row.example for row in self.rows]), None
        if carry_state:  # Examples of one length keep their order.
            memory = RecurrentMemory(runner.model.memory_shapes, range(1), runner.device, runner.engine.dtype)
            runner, examples = replace(runner, rows=1), examples._replace(lengths=[1] * len(self.rows))

        def compute(passes: list[ForwardContext]) -> list[Tensor]:
            return [_hidden_states(runner.model, replace(ctx, memory=memory), bool(self.pool)) for ctx in passes]

        for layers, at in runner.stream(examples, compute):
            own = layers[:, at.row, at.tokens][:, self.rows[at.number].span]
            yield at.number, _POOLS[self.pool](own[0]) if self.pool else own.clone()

    def attributes(self, number: int) -> dict[str, str]:
        """Those of a line's dataset in an HDF5 file."""
        return {"tokens": json.dumps(self.rows[number].names())}


def write_embeddings(
    sentences: Sentences | EmbedderInputs, runner: Runner, out: Path, carry_state: bool = False
) -> None:
    """A .npy file has a row for each line. In HDF5, line N is the dataset "N", whose attribute names the tokens."""
    if out.suffix == ".npy" and not sentences.pool:
        raise UserError(f"{out} can hold only one vector for each line. Add --pool, or name an .hdf5 file.")
    refuse_to_overwrite(out)
    make_folder(out.absolute().parent)
    partial, vectors = out.with_name(f".{out.name}.partial"), sentences.vectors(runner, carry_state)
    try:
        if out.suffix == ".npy":
            with partial.open("wb") as array:
                np.save(array, torch.stack(in_order(vectors)).numpy())
        else:
            write_hdf5(partial, ((str(n), x.numpy(), sentences.attributes(n)) for n, x in vectors))
        partial.replace(out)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def in_order(vectors: Iterator[tuple[int, Tensor]]) -> list[Tensor]:
    return [values for _, values in sorted(vectors, key=lambda numbered: numbered[0])]


def _hidden_states(model: Model, ctx: ForwardContext, last_only: bool) -> Tensor:
    """The output of the embedding and of each block, [layers + 1 or 1, rows, tokens, width]; no decoder's.

    As in transformers, the last one is taken after the stack's final norm, if it has one.
    """
    kept = slice(-1, None) if last_only else slice(None)
    if get_model_spec(model.config.family).recurrent:  # Its head gives all layers.
        layers = model.predict(ctx)
        if ctx.memory:
            ctx.memory.commit()
        return layers[kept]
    outputs: list[Tensor] = []
    for layer, states in model.trace(ctx):
        if outputs and not isinstance(layer, Block):  # The norm that ends an encoder.
            outputs[-1] = states.hidden
            break
        outputs = [*outputs, states.hidden][kept]
    else:
        outputs[-1] = model.head.predict(states, ctx).flatten(0, 1) if model.head else outputs[-1]
    return torch.stack(outputs).view(len(outputs), *ctx.batch.inputs.ids.shape, -1)
