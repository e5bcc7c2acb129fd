"""At the start of a run: choosing its tokenizer, and preparing those of its sources that are raw text."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from tokenizers import Tokenizer

from maskwork.config import DataConfig, Settings, SourceConfig
from maskwork.data_pipeline.corpus import Corpus, PreparedFolders
from maskwork.data_pipeline.prepare.pairs import pair_fields
from maskwork.data_pipeline.prepare.run_cache import PreparedCopies
from maskwork.data_pipeline.prepare.run_chats import with_chat_template_of_data
from maskwork.data_pipeline.prepare.tokenizer_sample import SAMPLE_CHARACTERS, sample_text, with_bounded_words
from maskwork.data_pipeline.prepare.word_list import count_words
from maskwork.data_pipeline.readers import InputFile, ReadOptions, fields_of, find_inputs, read_records
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer, same_ids
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.data_pipeline.tokenizer.training import train_tokenizer
from maskwork.errors import UserError

logger = logging.getLogger(__name__)


def prepare_sources(
    config: Settings,
    cache: Path,
    known: ModelTokenizer | None,
    predicts_words: bool,
    complete: Callable[[ModelTokenizer], ModelTokenizer] = lambda given: given,
    trains: bool = True,
    later: Sequence[SourceConfig] = (),
    folders: PreparedFolders | None = None,
) -> tuple[ModelTokenizer, list[str]]:
    """The run's tokenizer, and where each source of `config`, and then each of `later` phases, now is.

    Raw text is prepared into `cache`, once. A new tokenizer learns from the first phase's sources alone, so that a
    phase that is added later changes nothing.
    `known` is the tokenizer of the model that the run starts from, or of the run that it resumes. `complete` adds
    to the tokenizer what a new run needs. Without `trains`, the sources are only to be scored.
    """
    sources, storage = [*config.data.train, *later], config.data.storage
    corpora = [source for source in sources if source.is_corpus(config.objective)]
    texts = [source.path for source in corpora]
    folders = folders or PreparedFolders(storage)
    prepared = folders.among(texts)
    raw = {path: find_inputs([path], config.out, cache) for path in texts if path not in prepared}
    # A file of pairs may be listed several times, with other fields.
    readings = {source.origin: (source.path, pair_fields(config, source)) for source in corpora if source.path in raw}
    first = dict.fromkeys(readings[source.origin] for source in config.data.train if source.origin in readings)
    first_raw = [(raw[path], ReadOptions(pair=pair)) for path, pair in first]
    chosen = _choose_tokenizer(config, known, list(prepared.values()), first_raw, predicts_words, trains)
    tokenizer = ModelTokenizer(chosen, known.words, known.conventions) if known else ModelTokenizer(chosen)
    if trains and (config.model.init_from or config.teacher or not known):
        tokenizer = with_chat_template_of_data(tokenizer, config, prepared.values())
    tokenizer = complete(tokenizer)
    copies = PreparedCopies(cache, tokenizer)
    copied = {(path, pair): str(copies.of(raw[path], trains, pair)) for path, pair in dict.fromkeys(readings.values())}
    locations = [copied[readings[source.origin]] if source.origin in readings else source.path for source in sources]
    if predicts_words and not tokenizer.words:
        opened = list(folders.among(locations[: len(config.data.train)]).values())
        tokenizer = replace(
            tokenizer, words=count_words(opened, tokenizer.vocabulary.spellings, config.model.vocab_size)
        )
    return tokenizer, locations


def _choose_tokenizer(
    config: Settings,
    known: ModelTokenizer | None,
    prepared: list[Corpus],
    raw: list[tuple[list[InputFile], ReadOptions]],
    predicts_words: bool,
    trains: bool,
) -> Tokenizer:
    """The tokenizer that the model, the settings and the prepared corpora agree on; if none has one, a new one."""
    owners: dict[str, Callable[[], Tokenizer]] = {}
    given = f"data.tokenizer={config.data.tokenizer}"
    if known and config.data.tokenizer and not same_ids(load_tokenizer(config.data.tokenizer), known.backend):
        remedy = f"To give its model another, start a run in another `out`, with model.init_from={config.out}"
        if predicts_words:
            remedy = "Its model reads words, which it finds with that one: leave data.tokenizer out"
        raise UserError(f"{given} is another tokenizer than this run has. {remedy}.")
    if known:
        origin = config.model.init_from or (config.teacher.model if config.teacher else config.out)
        owner = given if config.data.tokenizer else f"the model {origin}"
        owners[owner] = lambda: known.backend
    elif config.data.tokenizer:
        owners[given] = partial(load_tokenizer, config.data.tokenizer)
    # Corpora that were prepared with one tokenizer have the same file, which is read once.
    by_file: dict[str, Corpus] = {}
    for corpus in prepared:
        by_file.setdefault(corpus.manifest.tokenizer_sha256, corpus)
    owners |= {f"the corpus {corpus.name}": corpus.read_tokenizer for corpus in by_file.values()}
    if owners:
        first, *others = owners
        tokenizer = owners[first]()
        may_adopt = bool(trains and config.model.init_from and not config.data.tokenizer and not predicts_words)
        for other in others:
            if not same_ids(owners[other](), tokenizer):
                raise UserError(
                    f"This run cannot use {other}: it has another tokenizer than {first}. "
                    "Prepare the text again with `--tokenizer` naming that one, or give the raw text."
                    + " To give the model that tokenizer, name the corpus as data.tokenizer."
                    * may_adopt
                )
        size = tokenizer.get_vocab_size()
        is_the_runs_own = known and not config.model.init_from
        if not is_the_runs_own and config.data.vocab_size not in (size, DataConfig.model_fields["vocab_size"].default):
            logger.info("The tokenizer is that of %s, with %d entries; data.vocab_size does not apply.", first, size)
        return tokenizer
    samples = [sample_text(files, options, SAMPLE_CHARACTERS // len(raw)) for files, options in raw]
    samples += [_supervised_text(source) for source in config.data.train if not source.is_corpus(config.objective)]
    size = config.data.vocab_size
    if config.model.vocab_size and not predicts_words:
        size = config.model.vocab_size
    return train_tokenizer(with_bounded_words(chain(*samples)), size)


def _supervised_text(source: SourceConfig) -> Iterator[str]:
    assert source.input and source.target
    for record in read_records(source.path, ReadOptions(), fields_of(source.input, source.target)):
        yield from (source.prefix + record.text(source.input), record.text(source.target))
