"""From prepared sources to the data loaders for training and validation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from maskwork.config import Config, SourceConfig
from maskwork.config.phases import all_sources, phases_of
from maskwork.data_pipeline.caches import ReadCaches
from maskwork.data_pipeline.corpus import Corpus, for_each_location
from maskwork.data_pipeline.loader.mixture import Mixture, mixing_rates
from maskwork.data_pipeline.loader.sources import CorpusSource, ExampleSource, Source
from maskwork.data_pipeline.loader.supervised import SupervisedSet
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.errors import UserError
from maskwork.io.storage import redact_url
from maskwork.objectives import ObjectiveContext, WeightedObjective, build_objectives

_SHARDS_CHECKED = 2000
"""Every rank compares the sizes of so many local shards with the manifest. Hashes guard all blocks as they are read."""


@dataclass(frozen=True)
class DataLoaders:
    """A run's batches for training and for validation."""

    phases: Sequence[Mixture]
    """One for each phase that is still to come."""
    valid: Sequence[Mixture] = ()
    """One for each set of `data.valid`; or else one of the blocks that are held out of the first phase's sources."""

    @property
    def train(self) -> Mixture:
        """That of the next step."""
        return self.phases[0]

    def retries(self) -> int:
        """How many failed requests have been made again."""
        storages = {id(source.storage): source.storage for each in self.phases for source in each.sources}
        return sum(storage.retries for storage in storages.values() if storage)

    def close(self) -> None:
        for mixture in (*self.phases, *self.valid):
            mixture.close()


def origin_of(source: SourceConfig) -> str:
    """What a source is read from, without any secret in its URL."""
    fields = f" ({source.prefix}{source.input} -> {source.target})" if source.input else ""
    return redact_url(source.path) + fields


class SourceCatalog:
    """Opens each of a run's sources once, and makes mixtures of them."""

    def __init__(self, bundle: TokenizerBundle, locations: Mapping[str, str]) -> None:
        """`locations` says where the source with each path is, once it is prepared."""
        self.bundle, self.locations = bundle, dict(locations)
        self._corpora: dict[str, Corpus] = {}
        self._supervised: dict[tuple[object, ...], SupervisedSet] = {}
        self._choices: dict[str, list[WeightedObjective]] = {}
        self._caches, self._checks_left = ReadCaches(), _SHARDS_CHECKED

    def mixture(self, config: Config, held_out: bool = False) -> Mixture:
        """The sources of `data.train`: their text for training, or what is held out of it."""
        self._open(config, config.data.train)
        paths = [redact_url(source.path) for source in config.data.train]
        listed = Counter(paths)
        names = [path if listed[path] == 1 else f"{path} ({index + 1})" for index, path in enumerate(paths)]
        named = list(zip(names, config.data.train, strict=True))
        train = [self._source(config, name, source, held_out=False) for name, source in named]
        chosen = [self._source(config, name, source, held_out=True) for name, source in named] if held_out else train
        return Mixture(chosen, _weights(config, train), config.seed)

    def validation(self, config: Config, trained_on: Sequence[SourceConfig]) -> list[Mixture]:
        """Each set of `data.valid` counts whole, unless the run also trains on it: then its held-out part does."""
        if not config.data.valid:
            return [self.mixture(config, held_out=True)]
        self._open(config, [*trained_on, *config.data.valid.values()])
        trained = {self.fingerprint(config, source) for source in trained_on}
        sets = [
            self._source(
                config, name, source, held_out=True, everything=self.fingerprint(config, source) not in trained
            )
            for name, source in config.data.valid.items()
        ]
        return [Mixture([source], [1], config.seed) for source in sets]

    def fingerprint(self, config: Config, source: SourceConfig) -> str:
        """A hash of a source's content."""
        return (self._examples(config, source) if source.input else self._corpus(config, source)).fingerprint

    def _source(
        self, config: Config, name: str, source: SourceConfig, held_out: bool, everything: bool = False
    ) -> Source:
        rows = config.batch.global_size
        if source.input:
            examples = self._examples(config, source)
            indices = range(len(examples.inputs)) if everything else examples.indices(held_out)
            return ExampleSource(name, examples.fingerprint, examples.example, indices, rows, config.seed, held_out)
        objective = source.objective or config.objective
        if (key := repr((objective, config.data.seq_len, config.model))) not in self._choices:
            self._choices[key] = build_objectives(self._context(config), objective)
        corpus = self._corpus(config, source)
        return CorpusSource(name, corpus, self._choices[key], rows, config.seed, held_out, everything)

    def _corpus(self, config: Config, source: SourceConfig) -> Corpus:
        self._open(config, [source])
        return self._corpora[source.path]

    def _open(self, config: Config, sources: Sequence[SourceConfig]) -> None:
        new = {
            each.path: self.locations[each.path]
            for each in sources
            if not each.input and each.path not in self._corpora
        }
        opened = for_each_location(lambda location: Corpus(location, config.data.storage, self._caches), new.values())
        self._corpora |= {path: opened[location] for path, location in new.items()}
        for corpus in opened.values():
            if not corpus.storage.remote and (shards := len(corpus.manifest.shards)) <= self._checks_left:
                self._checks_left -= shards
                for shard in range(shards):
                    corpus.check_size(shard)

    def _examples(self, config: Config, source: SourceConfig) -> SupervisedSet:
        key = source.path, source.prefix, source.input, source.target, config.data.seq_len
        if key not in self._supervised:
            self._supervised[key] = SupervisedSet(source, self.bundle.tokenizer, self._context(config))
        return self._supervised[key]

    def _context(self, config: Config) -> ObjectiveContext:
        return ObjectiveContext(config.data.seq_len, self.bundle.vocabulary, config.model)


def build_data_loaders(
    config: Config, bundle: TokenizerBundle, locations: Sequence[str], phase: int = 1
) -> DataLoaders:
    """The loaders of one phase alone, counted from 1. `locations` are as `prepare_sources` returned them."""
    catalog = SourceCatalog(bundle, {each.path: at for each, at in zip(all_sources(config), locations, strict=True)})
    return DataLoaders([catalog.mixture(phases_of(config)[phase - 1].config)], [catalog.mixture(config, held_out=True)])


def _weights(config: Config, sources: Sequence[Source]) -> list[float]:
    given = [source.weight for source in config.data.train if source.weight]
    if given and len(given) < len(sources):
        raise UserError("Give every source of data.train a weight, or none of them.")
    sizes = [max(1, source.examples) for source in sources]
    return given or mixing_rates(sizes, config.data.temperature, config.data.size_cap)
