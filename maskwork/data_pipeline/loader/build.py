"""From prepared sources to the data loaders for training and validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from maskwork.config import Config
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.loader.mixture import Mixture, mixing_rates
from maskwork.data_pipeline.loader.sources import CorpusSource, ExampleSource, Source
from maskwork.data_pipeline.loader.supervised import SupervisedSet
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.errors import UserError
from maskwork.io.storage import redact_url
from maskwork.objectives import ObjectiveContext, build_objectives


@dataclass(frozen=True)
class DataLoaders:
    """A run's batches for training and for validation."""

    train: Mixture
    valid: Mixture | None

    @property
    def fingerprints(self) -> list[str]:
        return [source.fingerprint for source in self.train.sources]

    def close(self) -> None:
        for mixture in filter(None, (self.train, self.valid)):
            mixture.close()


def build_data_loaders(config: Config, bundle: TokenizerBundle, locations: Sequence[str]) -> DataLoaders:
    """`locations` says where each source of `data.train` is, as `prepare_sources` returned it."""
    context = ObjectiveContext(config.data.seq_len, bundle.vocabulary, config.model)
    rows = config.batch.global_size
    paths = [redact_url(source.path) for source in config.data.train]
    train: list[Source] = []
    valid: list[Source] = []
    for index, (source, location) in enumerate(zip(config.data.train, locations, strict=True)):
        name = paths[index] if paths.count(paths[index]) == 1 else f"{paths[index]} ({index + 1})"
        if source.input:
            examples = SupervisedSet(source, bundle.tokenizer, context)
            make = partial(ExampleSource, name, examples.fingerprint, examples.example, rows=rows, seed=config.seed)
            train.append(make(examples.indices(held_out=False), held_out=False))
            valid.append(make(examples.indices(held_out=True), held_out=True))
            continue
        corpus = Corpus(location, config.data.storage)
        choices = build_objectives(context, source.objective or config.objective)
        if not corpus.storage.remote and len(corpus.manifest.shards) <= 1000:
            for shard in range(len(corpus.manifest.shards)):
                corpus.check_size(shard)
        train.append(CorpusSource(name, corpus, choices, rows, config.seed, held_out=False))
        valid.append(CorpusSource(name, corpus, choices, rows, config.seed, held_out=True))
    weights = _weights(config, train)
    return DataLoaders(Mixture(train, weights, config.seed), Mixture(valid, weights, config.seed))


def _weights(config: Config, sources: Sequence[Source]) -> list[float]:
    given = [source.weight for source in config.data.train if source.weight]
    if given and len(given) < len(sources):
        raise UserError("Give every source of data.train a weight, or none of them.")
    sizes = [max(1, source.examples) for source in sources]
    return given or mixing_rates(sizes, config.data.temperature, config.data.size_cap)
