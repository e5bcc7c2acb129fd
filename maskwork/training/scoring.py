"""Scoring a model as it trains: on a task's examples, or on the minimal pairs of `data.pairs`."""

from collections.abc import Callable, Mapping, Sequence

from maskwork.checkpoint.training_record import objective_parts
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.distributed.context import DistContext
from maskwork.engine.engine import Engine
from maskwork.inference.pairs import MinimalPair, PairRows
from maskwork.inference.runner import DecodingGraphs, Runner, can_pack
from maskwork.planning.recipe import Recipe
from maskwork.rows import row_format


def runner_of(
    engine: Engine, world: DistContext, fell_back: Callable[[Mapping[str, str]], None] = lambda reasons: None
) -> Runner:
    """The model as it stands in a run's engine. A pass has as many tokens as one of training, and so fits."""
    config, mesh = engine.config, engine.mesh
    whole = mesh.pipeline.size == mesh.experts.size == 1 and config.parallel.zero < 3
    tokens = engine.micro_size * config.data.seq_len
    graphs = DecodingGraphs(config.train.graphs, fell_back)
    return Runner(
        engine, can_pack(engine.whole_model), tokens, mesh=mesh, collective=world.collective, whole=whole, graphs=graphs
    )


def pair_rows(pairs: Sequence[MinimalPair], recipe: Recipe, step: int, tokenizer: ModelTokenizer) -> PairRows:
    """The rows by which `evaluate pairs` would score the run's checkpoint of this step."""
    rows = row_format(recipe.model_at(step), tokenizer.vocabulary)
    return PairRows(pairs, rows.trained_by(objective_parts(recipe.at(step))))
