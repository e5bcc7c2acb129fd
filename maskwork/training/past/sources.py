"""Finding the text that a run has read, in a phase that may have ended, and from any working folder."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from maskwork.config import Config, SourceConfig
from maskwork.config.urls import is_url
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.loader.build import SourceCatalog, location_key, names_of
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.prepare.run_sources import prepare_sources
from maskwork.data_pipeline.readers import Origin, ReadOptions, fields_of, read_records
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError, may_pass
from maskwork.io.files import visible_entries
from maskwork.runs.layout import RunFiles
from maskwork.runs.run import Run


class PastSources:
    """A source is known by its content, so any place that has that content will do. Nothing is written to the run."""

    def __init__(self, run: Run, tokenizer: ModelTokenizer, named: Sequence[str], cache: Path) -> None:
        """`named` are paths that the user has given. Raw text of which the run has no copy is prepared in `cache`."""
        self.run, self.tokenizer, self._named, self._cache = run, tokenizer, named, cache
        self._found: dict[str, SourceConfig] = {}
        """By fingerprint."""
        self.records = functools.cache(self._read_origins)
        """Gives the origin of each record of a supervised set that has been found, by its fingerprint."""
        self._copies: dict[str, str] = {}
        """By fingerprint, the run's prepared copies of raw text."""
        for copy in visible_entries(RunFiles(run.folder).data) if run.folder else ():
            with suppress(UserError):
                self._copies[Corpus(copy).fingerprint] = str(copy)

    def mixture(
        self, config: Config, fingerprints: Sequence[str | None], by_position: bool, folders: Sequence[str] = ()
    ) -> Mixture:
        """A phase's. A fingerprint is None where the run has kept none. Its jobs have worked in these `folders`."""
        catalog, listed = SourceCatalog(self.tokenizer, {}, by_position), config.data.train
        if len(fingerprints) != len(listed):
            raise UserError(f"The settings of {self.run.name} have been edited: they list other sources than it read.")
        found = [self._find(catalog, config, *each, folders) for each in zip(listed, fingerprints, strict=True)]
        mixture = catalog.mixture(config.changed(data={"train": tuple(found)}))
        mixture.rename(names_of(config))
        return mixture

    def _find(
        self,
        catalog: SourceCatalog,
        config: Config,
        source: SourceConfig,
        fingerprint: str | None,
        folders: Sequence[str],
    ) -> SourceConfig:
        """The source, with a path at which it lies now."""
        problems = []
        for path in dict.fromkeys(self._paths(source, fingerprint, folders)):
            try:
                at = self._prepared(config, source.changed(path=path))
                moved = source.changed(path=at, appends=source.appends or 0)  # A run records any other version.
                catalog.locations[location_key(moved)] = moved.path
                self._found[content := catalog.fingerprint(config, moved)] = moved
                if fingerprint in (None, content):
                    return moved
                problems.append(f"{moved.changed(path=path).origin} has other content now.")
            except UserError as error:
                if may_pass(error):
                    raise
                problems.append(str(error))
        raise UserError(
            f"Cannot find the text that {self.run.name} read as {source.origin}. {' '.join(dict.fromkeys(problems))} "
            "If it lies elsewhere, add data.train=PATH."
        )

    def _paths(self, source: SourceConfig, fingerprint: str | None, folders: Sequence[str]) -> Iterator[str]:
        if fingerprint in self._copies:
            yield self._copies[fingerprint]
        if not is_url(source.path) and not source.path.startswith("builtin:"):
            yield from (str(Path(folder, source.path)) for folder in folders)
        yield source.path
        yield from self._named if fingerprint else ()

    def _read_origins(self, fingerprint: str) -> list[Origin]:
        source = self._found[fingerprint]
        assert source.input and source.target
        return [
            each.origin for each in read_records(source.path, ReadOptions(), fields_of(source.input, source.target))
        ]

    def _prepared(self, config: Config, source: SourceConfig) -> str:
        """Where the source is once it is prepared, as at the run's start."""
        alone = config.changed(data={"train": (source,), "tokenizer": None}, model={"init_from": None})
        return prepare_sources(alone, self._cache, self.tokenizer, config.model.rows.predicts_words)[1][0]
