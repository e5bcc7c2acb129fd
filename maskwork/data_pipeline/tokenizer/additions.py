"""Completing the tokenizer of a new run: the marks that it was published with, and the special tokens that it lacks."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tokenizers import Tokenizer

from maskwork.config import FamilyTraits, Settings
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.data_pipeline.tokenizer.loading import FIM, MODES, tokenizer_folder
from maskwork.data_pipeline.tokenizer.published import Conventions
from maskwork.data_pipeline.tokenizer.roles import declare_roles, roles_of
from maskwork.objectives.registry import needed_tokens, run_objectives

logger = logging.getLogger(__name__)

_ROLES = {"pad": "<pad>", "bos": "<s>", "eos": "</s>", "cls": "<cls>", "sep": "<sep>", "mask": "<mask>"}
_GROUPS = {"modes": MODES, "fim": FIM}
"""By their field of `Vocabulary`."""


def completed(bundle: TokenizerBundle, phases: Sequence[Settings], traits: FamilyTraits) -> TokenizerBundle:
    """The bundle with all that the objectives of a new run need, in any of its phases."""
    first = phases[0]
    has_no_marks = "causal" in traits.row_kinds and traits.template == "$A" and not traits.unmarked
    if has_no_marks and first.data.tokenizer and not first.model.init_from:
        bundle = replace(bundle, conventions=_published_conventions(first.data.tokenizer))
    objectives = [objective for phase in phases for objective in run_objectives(phase)]
    return with_tokens(bundle, needed_tokens(objectives, "" if bundle.conventions else traits.template))


def _published_conventions(name: str) -> Conventions | None:
    """Those of `data.tokenizer`, which say whether it puts a start token before a text."""
    folder = tokenizer_folder(name)
    return TokenizerBundle.load(folder).conventions if folder else None


def with_tokens(bundle: TokenizerBundle, needed: Iterable[str]) -> TokenizerBundle:
    """The bundle with these roles and groups of tokens. New ones take the next ids, so text keeps its ids."""
    vocabulary, wanted = bundle.vocabulary, set(needed)
    roles = {role: token for role, token in _ROLES.items() if role in wanted and role not in vocabulary.named}
    groups = [tokens for name, tokens in _GROUPS.items() if name in wanted and not getattr(vocabulary, name)]
    added = [*roles.values(), *(token for tokens in groups for token in tokens)]
    if not added:
        return bundle
    tokenizer = Tokenizer.from_str(bundle.tokenizer.to_str())
    tokenizer.add_special_tokens(added)
    ids: dict[str, int] = tokenizer.get_vocab()
    declare_roles(tokenizer, roles_of(bundle.tokenizer) | {role: ids[token] for role, token in roles.items()})
    logger.warning(
        "The tokenizer lacks special tokens that this run needs. Added to it and to the embedding: %s.",
        ", ".join(f"{token} as id {ids[token]}" for token in added),
    )
    return replace(bundle, tokenizer=tokenizer)
