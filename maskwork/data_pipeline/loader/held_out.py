"""What a run validates on: text that none of its sources trains on, however that text was named."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maskwork.config import Config, SourceConfig
from maskwork.data_pipeline.loader.build import SourceCatalog, names_of
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.pairs import HeldOutPairs
from maskwork.data_pipeline.loader.scoring import ScoredSource
from maskwork.data_pipeline.loader.sources import ExampleSource, Source
from maskwork.data_pipeline.overlap import NOTABLE_SHARE, Found, among, trained_on
from maskwork.data_pipeline.split import Passages, whole_text
from maskwork.data_pipeline.survey import PHRASE_TOKENS
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.storage import redact_url
from maskwork.objectives.contrastive import Contrastive

logger = logging.getLogger(__name__)


class HeldOutSets:
    """The sets of `data.valid`, or else what is held out of each source. All ranks make this together.

    A named set counts whole, unless the run also trains on it: then its held-out part does. A document that some source
    trains on is left out, but in a run that holds out by position, which keeps the text that it had.
    """

    def __init__(
        self,
        catalog: SourceCatalog,
        config: Config,
        trained: Sequence[SourceConfig],
        collective: Collective,
        known_copies: str = "",
    ) -> None:
        """`known_copies` are the `copies` of the run's earlier jobs, whose sources may be gone by now."""
        self.catalog, self.config, self.trained, self.collective = catalog, config, trained, collective
        self._copies = np.frombuffer(bytes.fromhex(known_copies), "<u8")
        """Hashes of the documents that are left out."""
        named, objective = list(config.data.valid.values()), config.objective
        catalog.open(config, [*trained, *named], collective, split=trained)
        self._trained_texts = {catalog.fingerprint(config, each): each for each in trained if each.is_corpus(objective)}
        texts = {catalog.fingerprint(config, each): each for each in named or trained if each.is_corpus(objective)}
        self._passages = collective.run_on_rank0(
            lambda: {
                key: whole_text(catalog.corpus(config, source), capped=True)
                for key, source in texts.items()
                if key not in self._trained_texts
            }
        )
        self._passages |= {
            key: catalog.split(config, texts[key]).held_out for key in texts if key in self._trained_texts
        }
        self._leave_out_copies({key: redact_url(source.path) for key, source in texts.items()})

    @property
    def copies(self) -> str:
        """Those hashes in hexadecimal, as a checkpoint stores them."""
        return self._copies.astype("<u8").tobytes().hex()

    def of(self, phase: Config) -> list[Mixture]:
        """With this phase's objective and rows: a mixture for each named set, or one of the phase's sources."""
        if phase.data.valid:
            sets = [self._source(phase, name, source) for name, source in phase.data.valid.items()]
            return [Mixture([source], [1], phase.seed) for source in sets if source]
        sources = [self._source(phase, *named) for named in zip(names_of(phase), phase.data.train, strict=True)]
        if phase.objective.is_contrastive:  # A sample of a few batches would miss some sources.
            return [Mixture([source], [1], phase.seed) for source in sources if source]
        kept = [pair for pair in zip(sources, self.catalog.weights(phase), strict=True) if pair[0]]
        return [Mixture([each for each, _ in kept if each], [weight for _, weight in kept], phase.seed)] if kept else []

    def _source(self, phase: Config, name: str, source: SourceConfig) -> Source | None:
        rows = phase.batch.global_size
        if not source.is_corpus(phase.objective):
            examples, indices = self.catalog.examples(phase, source), self._example_indices(phase, name, source)
            if indices:
                return ExampleSource(name, examples.fingerprint, examples.example, indices, rows, phase.seed, True)
        elif (passages := self._passages[self.catalog.fingerprint(phase, source)]).tokens:
            corpus, choices = self.catalog.corpus(phase, source), self.catalog.objectives(phase, source)
            if isinstance(objective := choices[0].objective, Contrastive):
                return HeldOutPairs(name, corpus, passages, objective, rows, phase.seed)
            return ScoredSource(name, corpus, passages, choices, rows)
        if phase.data.valid and not self.catalog.by_position:
            raise UserError(
                f"data.valid: the run trains on all of {name}, so its loss would show nothing. Take those copies out "
                "of data.train, or name other text."
            )
        logger.warning(
            f"{name} has no text that the run does not train on, so it has no held-out loss. Set data.valid."
        )
        return None

    def _example_indices(self, phase: Config, name: str, source: SourceConfig) -> list[int]:
        examples, by_position = self.catalog.examples(phase, source), self.catalog.by_position
        trained = [self.catalog.examples(phase, each) for each in self.trained if each.input]
        is_trained = any(each.fingerprint == examples.fingerprint for each in trained)
        indices = examples.indices(True, by_position) if is_trained else np.arange(len(examples.inputs))
        inputs = [each.hashes[each.indices(False, by_position)] for each in trained]
        is_copy = np.isin(examples.hashes[indices], np.concatenate([examples.hashes[:0], *inputs]))
        self._report(name, is_copy, "examples", "data.train")
        kept: list[int] = indices[~is_copy | by_position].tolist()
        return kept

    def _leave_out_copies(self, names: dict[str, str]) -> None:
        """A source's own held-out text was compared with it when it was prepared."""
        found = self.collective.all_reduce(self.collective.run_on_all(self._search), _joined)
        for key, passages in self._passages.items():
            others = {name: each for (other, name), each in found.items() if other != key}
            everywhere = Found.union(Found(self._copies), *others.values())
            is_copy = among(passages.hashes, everywhere.documents)
            self._report(names[key], is_copy, "documents", _most_alike(passages, others))
            if not self.catalog.by_position:
                self._copies = np.union1d(self._copies, passages.hashes[is_copy])
                passages = self._passages[key] = passages.only(~is_copy)
            if len(passages.phrases) and (share := among(passages.phrases, everywhere.phrases).mean()) > NOTABLE_SHARE:
                logger.warning(
                    f"The held-out text of {names[key]} overlaps {_most_alike(passages, others)}: about {share:.0%} of "
                    f"its phrases of {PHRASE_TOKENS} tokens are trained on. That lowers its held-out loss."
                )

    def _search(self) -> dict[tuple[str, str], Found]:
        """By each source's fingerprint and name, what this rank's share of all the shards holds."""
        wanted = Found.union(*(Found(each.hashes, each.phrases) for each in self._passages.values()))
        rank, ranks = self.collective.rank, self.collective.size
        found, passed = {}, 0
        for key, source in self._trained_texts.items():
            corpus, split = self.catalog.corpus(self.config, source), self.catalog.split(self.config, source)
            if self._passages.keys() - {key}:
                own = range((rank - passed) % ranks, len(corpus.manifest.shards), ranks)
                found[key, redact_url(source.path)] = trained_on(wanted, corpus, split, own)
                passed += len(corpus.manifest.shards)
        return found

    def _report(self, name: str, is_copy: NDArray[np.bool_], kind: str, source: str) -> None:
        if is_copy.any():
            fate = "That lowers its held-out loss" if self.catalog.by_position else "Validation leaves them out"
            logger.warning(
                f"The held-out text of {name} overlaps {source}: {is_copy.sum():,} of its {len(is_copy):,} {kind} are "
                f"copies of ones that are trained on. {fate}."
            )


def _joined(first: dict[tuple[str, str], Found], second: dict[tuple[str, str], Found]) -> dict[tuple[str, str], Found]:
    return {key: Found.union(first[key], second[key]) for key in first}


def _most_alike(passages: Passages, found: dict[str, Found]) -> str:
    """The name of the source that holds the most of this text."""

    def shared(name: str) -> int:
        documents, phrases = found[name]
        return int(among(passages.hashes, documents).sum() + among(passages.phrases, phrases).sum())

    return max(filter(shared, found), key=shared, default="an earlier source")
