"""Completing the tokenizer of a new run: the template that it came with, and the special tokens that it lacks."""

import logging
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import chain

from tokenizers import Tokenizer

from maskwork.config import Settings
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.data_pipeline.tokenizer.roles import declare_roles, roles_of
from maskwork.data_pipeline.tokenizer.vocabulary import FIM, MODES, PSEUDO
from maskwork.objectives.registry import needed_tokens, run_objectives
from maskwork.rows import RowFormat

logger = logging.getLogger(__name__)

_ROLES = {"pad": "<pad>", "bos": "<s>", "eos": "</s>", "cls": "<cls>", "sep": "<sep>", "mask": "<mask>"}
_GROUPS = {"modes": MODES, "fim": FIM, "pseudo": PSEUDO}
"""By their field of `Vocabulary`."""


def with_special_tokens(
    tokenizer: ModelTokenizer, settings: Settings, rows: RowFormat, later: Sequence[Settings] = ()
) -> ModelTokenizer:
    """The tokenizer with all that the objectives of a new run need, in validation and in `later` phases too."""
    is_bare = rows.is_bare_decoder and not rows.plain_stream
    if is_bare and settings.data.tokenizer and not settings.model.init_from:
        tokenizer = replace(tokenizer, conventions=ModelTokenizer.named(settings.data.tokenizer).conventions)
    return with_tokens(tokenizer, _needed(tokenizer, settings, rows, later))


def lacking_tokens(tokenizer: ModelTokenizer, settings: Settings, rows: RowFormat) -> list[str]:
    """The tokens that `with_special_tokens` would add."""
    return _additions(tokenizer, _needed(tokenizer, settings, rows))


def size_without_additions(tokenizer: ModelTokenizer) -> int:
    """The tokenizer's entries, less those at its end that `with_special_tokens` may have put there."""
    addable, size = {*_ROLES.values(), *chain(*_GROUPS.values())}, tokenizer.vocabulary.size
    while size and tokenizer.backend.id_to_token(size - 1) in addable:
        size -= 1
    return size


def _needed(tokenizer: ModelTokenizer, settings: Settings, rows: RowFormat, later: Sequence[Settings] = ()) -> set[str]:
    validation = settings.changed(data={"train": tuple(settings.data.valid.values())})
    readers = [validation, settings, *later]
    return needed_tokens(chain(*map(run_objectives, readers)), "" if tokenizer.conventions else rows.template[0])


def _additions(tokenizer: ModelTokenizer, needed: Container[str]) -> list[str]:
    vocabulary = tokenizer.vocabulary
    roles = [token for role, token in _ROLES.items() if role in needed and role not in vocabulary.named]
    groups = [tokens for name, tokens in _GROUPS.items() if name in needed and not getattr(vocabulary, name)]
    return [*roles, *chain(*groups)]


def with_tokens(tokenizer: ModelTokenizer, needed: Container[str]) -> ModelTokenizer:
    """The tokenizer with these roles and groups of tokens. New ones take the next ids, so text keeps its ids."""
    added = _additions(tokenizer, needed)
    if not added:
        return tokenizer
    backend = Tokenizer.from_str(tokenizer.backend.to_str())
    backend.add_special_tokens(added)
    ids: dict[str, int] = backend.get_vocab()
    new_roles = {role: ids[token] for role, token in _ROLES.items() if token in added}
    declare_roles(backend, roles_of(tokenizer.backend) | new_roles)
    logger.warning(
        "The tokenizer lacks special tokens that this run needs. Added to it and to the embedding: %s.",
        ", ".join(f"{token} as id {ids[token]}" for token in added),
    )
    return replace(tokenizer, backend=backend)
