"""Replaced-token detection: a generator fills masks in, and the run's model says which tokens it has changed.

The samples must reach a pipeline's first stage before the discriminator can begin. So the generator runs forward
first, with the dropout that it then learns with.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.config import Config, ModelConfig
from maskwork.config.methods.networks import GENERATOR, GeneratorSettings
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models import ForwardContext, Model, build_model, get_model_spec
from maskwork.models.forward_context import INPUT_IDS
from maskwork.models.layers.base import States
from maskwork.models.layers.detection import DETECTION, REPLACED, DetectionHead
from maskwork.models.layers.embeddings import TokenEmbedding
from maskwork.models.layers.heads import Head, LanguageHead
from maskwork.models.losses import LossTerm
from maskwork.models.model import Network, Output
from maskwork.steps.step import Engine, Step


class ReplacedTokens(Step):
    """The step of the objective `replaced_tokens`. The term `target` is the generator's."""

    objective: GeneratorSettings
    _generator: ModelConfig

    @classmethod
    def check(cls, phases: Sequence[Config]) -> None:
        model = phases[0].model
        if phases[0].task:
            raise UserError("replaced_tokens pretrains. Leave `objective` out to fine-tune.")
        if not isinstance(build_model(model).head, DetectionHead):
            raise UserError(
                f"The objective replaced_tokens needs a discriminator's head, which this {model.family} lacks. BERT "
                "has one, though not as a RoBERTa or a DistilBERT, and so has ModernBERT."
            )
        if len({(each.sharing, each.generator(model)) for each in map(_settings_of, phases)}) > 1:
            raise UserError(
                "objective.sharing, generator_layers and generator_width hold for the whole run. To change them, start "
                "another run with model.init_from."
            )

    def begin_phase(self, config: Config) -> None:
        self.objective = _settings_of(config)
        self._generator = self.objective.generator(config.model)
        vars(self).pop("terms", None)  # A phase may change their weights.
        super().begin_phase(config)
        self.networks[GENERATOR].model.reconfigure(self._generator)

    def declare_networks(self) -> dict[str, Network]:
        params, config = self.model.params, self._generator
        store = _GeneratorStore(**vars(params / GENERATOR), objective=self.objective)
        generator = Model(config, get_model_spec(config.family).layers(store, config), params)
        own, shared = self.model.layers[0], generator.layers[0]
        assert isinstance(own, TokenEmbedding) and isinstance(shared, TokenEmbedding)
        shared.name = store.prefix + ".embedding"  # It names the site of its dropout.
        if self.objective.added_to:
            own.add_to(shared)
        return super().declare_networks() | {GENERATOR: Network(generator, trained=True)}

    def declare_terms(self) -> list[LossTerm]:
        return [*super().declare_terms(), replace(DETECTION, weight=self.objective.weight)]

    def run(self, engine: Engine, micro_batches: Sequence[ForwardContext], learn: bool) -> list[Output]:
        filled = self.read_ahead(engine, micro_batches, self.filled_in, GENERATOR, empty=_room)
        generating = [replace(ctx, network=GENERATOR) for ctx in micro_batches]
        detecting = [
            replace(ctx, given={INPUT_IDS: ids, REPLACED: replaced})
            for ctx, (ids, replaced) in zip(micro_batches, filled, strict=True)
        ]
        return super().run(engine, [*generating, *detecting], learn)

    def reads_ahead(self) -> list[str]:
        return [GENERATOR]

    def filled_in(self, head: Head, states: States, ctx: ForwardContext) -> Tensor:
        """[2, rows, length]: the text with a sample at each target, and 1 where that is not the original token."""
        assert isinstance(head, LanguageHead)
        (x, tokens), batch = head.read_share(states, ctx), ctx.batch
        key, x = ctx.random_key("generator.samples"), head.transform(x.flatten(0, 1), ctx)
        samples = head.output.sample(x, key, tokens.dropout_ids.flatten(), ctx.tp).view(tokens.shape)
        samples = ctx.cp.gather(samples, batch.labels.shape[1])
        text = F.pad(batch.inputs.ids[None], (0, 1, 0, 0, 0, 1))  # Targets that are padding go to a spare column.
        columns = torch.where(batch.labels >= 0, batch.targets, text.shape[2] - 1)
        text.scatter_(2, columns.expand(2, -1, -1), torch.stack((samples, samples != batch.labels)))
        return text[:, :, :-1]


@dataclass(frozen=True, kw_only=True)
class _GeneratorStore(ParamStore):
    """It gives the generator's parameters their stored names. Those that are the discriminator's are so tied."""

    objective: GeneratorSettings

    def name(self, name: str) -> str:
        return self.objective.stored_name(super().name(name).removeprefix(f"{GENERATOR}."))


def _settings_of(config: Config) -> GeneratorSettings:
    settings = GeneratorSettings.of(config.objective)
    assert settings
    return settings


def _room(ctx: ForwardContext) -> Tensor:
    return ctx.batch.inputs.ids.new_empty(2, *ctx.batch.inputs.ids.shape)
