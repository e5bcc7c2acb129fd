"""`--append`: what new text must have in common with a corpus, and the corpus's next version.

An append changes no file but the manifest, and keeps the former one. So a run can go on reading the version it has.
"""

import hashlib
from collections import Counter
from dataclasses import replace

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.prepare.text_tokenizer import StoredTokenizer
from maskwork.data_pipeline.readers.pairs import PairFields
from maskwork.data_pipeline.shard_format import FORMAT_VERSION, Chats, CorpusManifest, Pairs, Version, manifest_name
from maskwork.data_pipeline.tokenizer.loading import same_ids
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError
from maskwork.io.object_store import ObjectStore


def tokenizer_for(corpus: Corpus, given: StoredTokenizer | None) -> StoredTokenizer:
    """The corpus's own. One that the user names may bring a chat template, if the corpus has none yet."""
    own = StoredTokenizer(ModelTokenizer(corpus.tokenizer, conventions=corpus.read_conventions()))
    if not given:
        return own
    backend = given.whole.backend
    if backend.get_vocab_size() != corpus.manifest.vocab_size or not same_ids(backend, corpus.tokenizer):
        raise UserError(f"{corpus.name} has another tokenizer. Leave --tokenizer out: an append takes the corpus's.")
    if not own.chat_template:
        return StoredTokenizer(replace(own.whole, conventions=given.whole.conventions))
    if given.chat_template and given.chat_template.description != own.chat_template.description:
        raise UserError(
            f"{corpus.name} has another chat template. Leave --tokenizer out: an append takes the corpus's."
        )
    return own


def check_alike(corpus: Corpus, pair: PairFields | None, keeps_special: bool, chinese_words: bool) -> None:
    """Refuse options with which the new shards would mean something else than the old."""
    manifest = corpus.manifest
    flags = {
        "--input and --target": (bool(manifest.pairs), bool(pair)),
        "--keep-special-tokens": (manifest.keeps_special_tokens, keeps_special),
        "--chinese-words": (manifest.chinese_words, chinese_words),
    }
    for flag, (then, now) in flags.items():
        if then not in (None, now):
            raise UserError(f"{corpus.name} was prepared with{'out' * now} {flag}. Append in the same way.")
    if pair and pair.prompts != manifest.prompts:
        query, document = manifest.prompts
        raise UserError(
            f"{corpus.name} has other prompts. Give --query-prompt {query!r} --document-prompt {document!r}."
        )


def with_counts(earlier: CorpusManifest, added: CorpusManifest) -> CorpusManifest:
    """The earlier manifest, with all that the append has left out counted in."""
    dropped = {
        reason: dict(Counter(earlier.dropped.get(reason)) + Counter(added.dropped.get(reason)))
        for reason in sorted(earlier.dropped | added.dropped)
    }
    sums = {name: getattr(earlier, name) + getattr(added, name) for name in ("empty_documents", "bad_records")}
    return earlier.model_copy(update=sums | {"dropped": dropped, "parts": added.parts})


def next_version(earlier: Corpus, added: CorpusManifest, store: ObjectStore) -> CorpusManifest:
    """Without its split. The earlier manifest is stored under its version's name."""
    old = earlier.manifest
    store.put(manifest_name(len(old.earlier)), stored := old.model_dump_json(indent=1).encode())
    version = Version(fingerprint=earlier.fingerprint, manifest_sha256=hashlib.sha256(stored).hexdigest())
    sums = {
        name: getattr(old, name) + getattr(added, name) for name in ("documents", "tokens", "unknown_tokens", "shards")
    }
    spelled = Counter(old.spelled_special_tokens) + Counter(added.spelled_special_tokens)
    changes = {
        "format_version": FORMAT_VERSION,
        "earlier": [*old.earlier, version],
        "text_bytes": old.text_bytes and added.text_bytes and old.text_bytes + added.text_bytes,
        "spelled_special_tokens": dict(sorted(spelled.items())),
        "chats": Chats.joined(old.chats, added.chats),
        "pairs": Pairs.joined(old.pairs, added.pairs),
        "conventions_sha256": old.conventions_sha256 or added.conventions_sha256,
        "deduplicated": added.deduplicated,
    }
    return with_counts(old, added).model_copy(update=sums | changes)
