"""The keys that a corpus keeps of its own documents, so that an append finds copies of them without reading it."""

from itertools import groupby

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.prepare.curation.keys import keys_of, stored_keys
from maskwork.data_pipeline.prepare.curation.scanning import Scanner, segments_of
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.shard_format import Deduplication, Shard
from maskwork.data_pipeline.split import documents_of
from maskwork.io.manifest import VersionedModel, parse
from maskwork.io.object_store import ObjectStore


def keys_name(part: int, segment: int, kind: str) -> str:
    return f"signatures/{part:05d}-{segment:05d}.{kind}"


class Signatures(VersionedModel):
    """The files of keys that cover a corpus's first shards. Those for near copies serve for exact ones too."""

    shards: int = 0
    keys: dict[str, int] = {}  # noqa: RUF012
    """By file, at most how many it has."""
    by_tokens: bool = False
    """Whether some were made from shards, and so know exact copies by their tokens."""

    @classmethod
    def of(cls, corpus: Corpus, store: ObjectStore, kind: Deduplication) -> "Signatures":
        """Those of its latest version that has any."""
        for fingerprint in reversed(corpus.versions):
            for name in dict.fromkeys(f"signatures/{fingerprint[:16]}.{each}.json" for each in (kind, "near")):
                if stored := store.get(name):
                    return parse(cls, stored, store.name_of(name))
        return cls()

    def save(self, fingerprint: str, store: ObjectStore, kind: Deduplication) -> None:
        store.put(f"signatures/{fingerprint[:16]}.{kind}.json", self.model_dump_json().encode())

    def lacking(self, corpus: Corpus) -> dict[int, list[Shard]]:
        """By part, the shards that are not covered."""
        rest = corpus.manifest.shards[self.shards :]
        return {part: list(shards) for part, shards in groupby(rest, lambda shard: shard.part)}


def sign(corpus: Corpus, part: int, store: ObjectStore, kind: Deduplication) -> dict[str, int]:
    """Make the keys of one part from its shards. Returns the number in each file."""
    counts = {}
    for number, documents in enumerate(documents_of(corpus)):
        if len(documents.hashes):
            store.put(name := keys_name(part, number, "tokens"), stored_keys(keys_of(documents.hashes, 0, True)))
            counts[name] = len(documents.hashes)
    if kind == "near":
        pieces = (
            Piece(text, not index) for texts in corpus.documents() for index, text in enumerate(filter(None, texts))
        )
        for number, segment in enumerate(segments_of(pieces, [])):
            _, keys = Scanner(kind).scan(segment)
            store.put(name := keys_name(part, number, "decoded"), stored_keys(keys))
            counts[name] = len(keys)
    return counts
