"""From prepared sources to the data loaders for training."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from maskwork.config import Config, SourceConfig
from maskwork.data_pipeline.caches import ReadCaches
from maskwork.data_pipeline.corpus import Corpus, for_each_location
from maskwork.data_pipeline.loader.mixture import Mixture, mixing_rates
from maskwork.data_pipeline.loader.pairs import PairSource, check_kind, training_pairs
from maskwork.data_pipeline.loader.sources import CorpusSource, ExampleSource, Source
from maskwork.data_pipeline.loader.supervised import SupervisedSet
from maskwork.data_pipeline.split import Split, split_of
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.storage import redact_url
from maskwork.objectives import ObjectiveContext, WeightedObjective, build_objectives
from maskwork.objectives.contrastive import Contrastive

_SHARDS_CHECKED = 2000
"""Every rank compares the sizes of so many local shards with the manifest. Hashes guard all blocks as they are read."""


@dataclass(frozen=True)
class DataLoaders:
    """A run's batches for training and for validation."""

    phases: Sequence[Mixture]
    """One for each phase that is still to come."""
    valid: Sequence[Mixture] = ()
    """One for each set of `data.valid`; or else one of the text that is held out of the first phase's sources."""
    valid_by_phase: Mapping[int, Sequence[Mixture]] = field(default_factory=dict)
    """The same for each phase whose rows are of another kind, by the step after which it begins."""

    @property
    def train(self) -> Mixture:
        """That of the next step."""
        return self.phases[0]

    def retries(self) -> int:
        """How many failed requests this process has made again."""
        corpora = {source.corpus for each in self.phases for source in each.sources}
        return sum(corpus.storage.retries for corpus in corpora if corpus)

    def close(self) -> None:
        for mixture in chain(self.phases, self.valid, *self.valid_by_phase.values()):
            mixture.close()


def location_key(source: SourceConfig) -> str:
    """What `SourceCatalog.locations` knows a source by. A file of pairs is prepared anew for other fields."""
    return source.origin if source.input else source.path


def names_of(config: Config) -> list[str]:
    """What the sources of `data.train` are called in the log and the metrics."""
    paths = [redact_url(source.path) for source in config.data.train]
    listed = Counter(paths)
    return [path if listed[path] == 1 else f"{path} ({index + 1})" for index, path in enumerate(paths)]


class SourceCatalog:
    """Opens each of a run's sources once, and makes mixtures of them."""

    def __init__(self, tokenizer: ModelTokenizer, locations: Mapping[str, str], by_position: bool = False) -> None:
        """`locations` says where each source is, by its `location_key`, once it is prepared.

        `by_position` is for a run that began before checkpoint format 3, and keeps the text that it held out.
        """
        self.tokenizer, self.locations, self.by_position = tokenizer, dict(locations), by_position
        self._corpora: dict[str, Corpus] = {}
        self._versions: dict[tuple[str, int | None], Corpus] = {}
        self._splits: dict[str, Split] = {}
        """By fingerprint."""
        self._supervised: dict[tuple[object, ...], SupervisedSet] = {}
        self._choices: dict[str, list[WeightedObjective]] = {}
        self._caches, self._checks_left = ReadCaches(), _SHARDS_CHECKED

    def open(
        self, config: Config, sources: Sequence[SourceConfig], collective: Collective, split: Sequence[SourceConfig]
    ) -> None:
        """Open the sources on all ranks. One rank reads the splits of those in `split`, or works them out."""
        collective.run_on_all(lambda: self._open(config, sources))
        corpora = [each for each in split if each.is_corpus(config.objective)]
        wanted = collective.run_on_all(lambda: {each.origin: self._version(each) for each in corpora})
        new = {at: corpus for at, corpus in wanted.items() if corpus.fingerprint not in self._splits}
        splits = collective.run_on_rank0(lambda: for_each_location(lambda at: split_of(new[at], self.by_position), new))
        self._splits |= {new[at].fingerprint: each for at, each in splits.items()}

    def mixture(self, config: Config) -> Mixture:
        """The text to train on of the sources of `data.train`."""
        if config.model.rows.predicts_words and config.batch.global_size < 2 and not self.by_position:
            raise UserError(
                "Each direction of this model trains on its own rows, so batch.global_size must be above 1."
            )
        self._open(config, config.data.train)
        sources = [self._source(config, *named) for named in zip(names_of(config), config.data.train, strict=True)]
        return Mixture(sources, self.weights(config), config.seed)

    def weights(self, config: Config) -> list[float]:
        """Of the sources of `data.train`: those given, or else by their sizes."""
        given = [source.weight for source in config.data.train if source.weight]
        if given and len(given) < len(config.data.train):
            raise UserError("Give every source of data.train a weight, or none of them.")
        if given:
            return given
        sizes = [max(1, self._rows_in(config, source)) for source in config.data.train]
        return mixing_rates(sizes, config.data.temperature, config.data.size_cap)

    def fingerprint(self, config: Config, source: SourceConfig) -> str:
        """A hash of a source's content."""
        return (self.corpus if source.is_corpus(config.objective) else self.examples)(config, source).fingerprint

    def corpus(self, config: Config, source: SourceConfig) -> Corpus:
        self._open(config, [source])
        corpus = self._version(source)
        check_kind(corpus, config.objective, source)
        return corpus

    def split(self, config: Config, source: SourceConfig) -> Split:
        corpus = self.corpus(config, source)
        if corpus.fingerprint not in self._splits:
            self._splits[corpus.fingerprint] = split_of(corpus, self.by_position)
        return self._splits[corpus.fingerprint]

    def objectives(self, config: Config, source: SourceConfig) -> list[WeightedObjective]:
        objective = source.objective or config.objective
        if (key := repr((objective, config.data.seq_len, config.model))) not in self._choices:
            self._choices[key] = build_objectives(self._context(config), objective)
        return self._choices[key]

    def _version(self, source: SourceConfig) -> Corpus:
        """Of an open corpus, the version that the source names."""
        if (key := (location_key(source), source.appends)) not in self._versions:
            self._versions[key] = self._corpora[key[0]].after(source.appends)
        return self._versions[key]

    def _rows_in(self, config: Config, source: SourceConfig) -> int:
        """The size of what is trained on."""
        if config.objective.is_contrastive:
            return training_pairs(self.corpus(config, source), self.split(config, source))
        if source.input:
            return len(self.examples(config, source).indices(False, self.by_position))
        window = max(choice.objective.window for choice in self.objectives(config, source))
        return len(self.split(config, source).training) // window

    def _source(self, config: Config, name: str, source: SourceConfig) -> Source:
        rows = config.batch.global_size
        if not source.is_corpus(config.objective):
            examples = self.examples(config, source)
            indices = examples.indices(False, self.by_position).tolist()
            return ExampleSource(name, examples.fingerprint, examples.example, indices, rows, config.seed, False)
        choices = self.objectives(config, source)
        corpus, split = self.corpus(config, source), self.split(config, source)
        if isinstance(objective := choices[0].objective, Contrastive):
            return PairSource(name, corpus, split, objective, rows, config.seed)
        return CorpusSource(name, corpus, split, choices, rows, config.seed)

    def _open(self, config: Config, sources: Sequence[SourceConfig]) -> None:
        keys = (location_key(each) for each in sources if each.is_corpus(config.objective))
        new = {key: self.locations[key] for key in keys if key not in self._corpora}
        opened = for_each_location(lambda location: Corpus(location, config.data.storage, self._caches), new.values())
        self._corpora |= {key: opened[location] for key, location in new.items()}
        for corpus in opened.values():
            if not corpus.storage.remote and (shards := len(corpus.manifest.shards)) <= self._checks_left:
                self._checks_left -= shards
                for shard in range(shards):
                    corpus.check_size(shard)

    def examples(self, config: Config, source: SourceConfig) -> SupervisedSet:
        key = source.path, source.prefix, source.input, source.target, config.data.seq_len
        if key not in self._supervised:
            self._supervised[key] = SupervisedSet(source, self.tokenizer.backend, self._context(config))
        return self._supervised[key]

    def _context(self, config: Config) -> ObjectiveContext:
        return ObjectiveContext(config.data.seq_len, self.tokenizer.vocabulary, config.model)
