"""Scoring a model as it trains: on a task's examples, or on the minimal pairs of `data.pairs`."""

from collections.abc import Callable, Mapping, Sequence

from maskwork.checkpoint.training_record import objective_parts
from maskwork.config import Config
from maskwork.config.phases import in_force, phases_of
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.distributed.context import DistContext
from maskwork.engine.engine import Engine
from maskwork.inference.pairs import MinimalPair, PairRows
from maskwork.inference.runner import DecodingGraphs, Runner, can_pack
from maskwork.planning.recipe import is_causal_at
from maskwork.rows import row_format


def runner_of(
    engine: Engine, world: DistContext, fell_back: Callable[[Mapping[str, str]], None] = lambda reasons: None
) -> Runner:
    """The model as it stands in a run's engine. A pass has as many tokens as one of training, and so fits."""
    config, mesh = engine.config, engine.mesh
    whole = mesh.pipeline.size == 1 and config.parallel.zero < 3
    tokens = engine.micro_size * config.data.seq_len
    graphs = DecodingGraphs(config.train.graphs, fell_back)
    return Runner(
        engine, can_pack(engine.whole_model), tokens, mesh=mesh, collective=world.collective, whole=whole, graphs=graphs
    )


def pair_rows(pairs: Sequence[MinimalPair], config: Config, step: int, bundle: TokenizerBundle) -> PairRows:
    """The rows by which `evaluate pairs` would score the run's checkpoint of this step."""
    phases = phases_of(config)
    phase, causal = in_force(phases, max(1, step)).config, is_causal_at(phases, step)
    model = phase.model if causal is None else phase.model.changed(causal=causal)
    return PairRows(pairs, row_format(model, bundle.vocabulary).trained_by(objective_parts(phase)))
