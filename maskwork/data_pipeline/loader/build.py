"""From `data.train` to prepared corpora, and from those to the mixtures for training and validation."""

import hashlib
import json
import pydoc_data.topics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from tokenizers import Tokenizer

from maskwork.config import Config, Settings, SourceConfig
from maskwork.data_pipeline.corpus import Corpus, is_prepared
from maskwork.data_pipeline.loader.mixture import Mixture, shares
from maskwork.data_pipeline.loader.sources import CorpusSource, ExampleSource, Source
from maskwork.data_pipeline.loader.supervised import SupervisedSet, fields_of, fill
from maskwork.data_pipeline.loader.word_list import count_words
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.prepare.tokenizer_sample import SAMPLE_CHARACTERS, sample_text
from maskwork.data_pipeline.readers import InputFile, ReadOptions, find_inputs, read_records
from maskwork.data_pipeline.shard_format import MANIFEST
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.data_pipeline.tokenizer.loading import fingerprint, load_tokenizer, train_tokenizer
from maskwork.errors import UserError
from maskwork.io.files import make_folder, write_atomically
from maskwork.io.storage import shown
from maskwork.objectives import ObjectiveContext, build_objectives

PYTHON_REFERENCE = "builtin:python-reference"


@dataclass(frozen=True)
class DataLoaders:
    train: Mixture
    valid: Mixture | None

    @property
    def fingerprints(self) -> list[str]:
        return [source.fingerprint for source in self.train.sources]

    def close(self) -> None:
        for mixture in filter(None, (self.train, self.valid)):
            mixture.close()


def prepare_sources(
    config: Settings, cache: Path, known: TokenizerBundle | None, reads_words: bool
) -> tuple[TokenizerBundle, list[str]]:
    """The tokenizer, and where each source now is. Raw text is prepared into `cache`, once."""
    sources = config.data.train
    prepared = {
        s.path: Corpus(s.path, config.data.storage)
        for s in sources
        if not s.input and is_prepared(s.path, config.data.storage)
    }
    raw = {s.path: _raw_files(s.path, cache, config.out) for s in sources if not s.input and s.path not in prepared}
    tokenizer = _choose_tokenizer(config, known, list(prepared.values()), list(raw.values()), reads_words)
    locations = {source.path: source.path for source in sources}
    for path, files in raw.items():
        key = hashlib.sha256(f"{files}{fingerprint(tokenizer)}".encode(errors="replace")).hexdigest()[:16]
        if not (cache / key / MANIFEST).is_file():
            Preparation(files, cache / key, tokenizer, valid_fraction=0.01).run()
        locations[path] = str(cache / key)
    words = known.words if known else ()
    if reads_words and not words:
        corpora = [Corpus(location, config.data.storage) for location in locations.values()]
        words = count_words(corpora, TokenizerBundle(tokenizer).vocabulary.spellings, config.model.vocab_size)
    return TokenizerBundle(tokenizer, words), [locations[source.path] for source in sources]


def _raw_files(path: str, cache: Path, out: Path) -> list[InputFile]:
    if path != PYTHON_REFERENCE:
        return find_inputs([path], exclude=out)
    file = cache / "python-reference.jsonl"
    if not file.is_file():
        make_folder(cache)
        topics = dict.fromkeys(text for _, text in sorted(pydoc_data.topics.topics.items()))
        write_atomically(file, "".join(json.dumps({"text": text}) + "\n" for text in topics))
    return find_inputs([file])


def _choose_tokenizer(
    config: Settings,
    known: TokenizerBundle | None,
    prepared: list[Corpus],
    raw: list[list[InputFile]],
    reads_words: bool,
) -> Tokenizer:
    claims = [(f"The corpus {corpus.name}", corpus.tokenizer) for corpus in prepared]
    if config.data.tokenizer:
        claims.insert(0, (f"data.tokenizer={config.data.tokenizer}", load_tokenizer(config.data.tokenizer)))
    if known:
        claims.insert(0, (f"The model {config.model.init_from or config.out}", known.tokenizer))
    for owner, tokenizer in claims[1:]:
        if fingerprint(tokenizer) != fingerprint(claims[0][1]):
            raise UserError(
                f"{owner} has another tokenizer than t{claims[0][0][1:]}. "
                "Prepare the text again with `--tokenizer` naming that one, or give the raw text."
            )
    if claims:
        return claims[0][1]
    samples = [sample_text(files, ReadOptions(), SAMPLE_CHARACTERS // len(raw)) for files in raw]
    samples += [_supervised_text(source) for source in config.data.train if source.input]
    size = config.data.vocab_size
    if config.model.vocab_size and not reads_words:
        size = config.model.vocab_size
    return train_tokenizer(chain(*samples), size)


def _supervised_text(source: SourceConfig) -> Iterator[str]:
    assert source.input and source.target
    for record in read_records(source.path, ReadOptions(), fields_of(source.input)):
        yield from (source.prefix + fill(source.input, record), fill(source.target, record))


def build_data_loaders(
    config: Config, bundle: TokenizerBundle, locations: Sequence[str], train: bool = True
) -> DataLoaders:
    """Without `train`, both mixtures read the held-out text."""
    frame = ObjectiveContext(config.data.seq_len, bundle.vocabulary, config.model)
    rows = config.batch.global_size
    paths = [shown(source.path) for source in config.data.train]
    pairs: list[Sequence[Source]] = []
    sides = (not train, True)
    for index, (source, location) in enumerate(zip(config.data.train, locations, strict=True)):
        name = paths[index] if paths.count(paths[index]) == 1 else f"{paths[index]} ({index + 1})"
        if source.input:
            examples = SupervisedSet(source, bundle.tokenizer, frame)
            make = partial(ExampleSource, name, examples.fingerprint, examples.example)
            pairs.append([make(examples.indices(held_out), rows, config.seed, held_out) for held_out in sides])
            continue
        corpus = Corpus(location, config.data.storage)
        choices = build_objectives(frame, source.objective or config.objective)
        if not corpus.storage.remote and len(corpus.manifest.shards) <= 1000:
            for shard in range(len(corpus.manifest.shards)):
                corpus.check_size(shard)
        pairs.append([CorpusSource(name, corpus, choices, rows, config.seed, held_out) for held_out in sides])
    training, validation = zip(*pairs, strict=True)
    weights = _weights(config, training)
    return DataLoaders(Mixture(training, weights, config.seed), Mixture(validation, weights, config.seed))


def _weights(config: Config, sources: Sequence[Source]) -> list[float]:
    given = [source.weight for source in config.data.train if source.weight]
    if given and len(given) < len(sources):
        raise UserError("Give every source of data.train a weight, or none of them.")
    return given or shares(
        [max(1, source.examples) for source in sources], config.data.temperature, config.data.size_cap
    )
