"""A trained model under another tokenizer: its conventions in the new ids, and where each new row starts from."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenizers import Tokenizer, models

from maskwork.data_pipeline.tokenizer.loading import keeps_ids, parse_tokenizer
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.data_pipeline.tokenizer.published import Conventions
from maskwork.data_pipeline.tokenizer.roles import ROLES, declare_roles, roles_of
from maskwork.data_pipeline.tokenizer.vocabulary import Notation

logger = logging.getLogger(__name__)

_OF_ORDINARY_TOKENS = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens")
"""The settings of generation that name ids of text, which mean nothing under another tokenizer."""


@dataclass(frozen=True)
class TokenSources:
    """From which of a model's rows each row of its new vocabulary starts: it is their mean."""

    pieces: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """By new id. No pieces stand for all the old rows. An id that is left out keeps its row, if it has one."""
    keeps_ids: bool = True
    """Whether every old token has its old id."""
    unspelled: frozenset[int] = frozenset()
    """The new ids that the old tokenizer has only its unknown token for. Noise sets their rows apart."""


def adopted(own: ModelTokenizer, given: ModelTokenizer) -> ModelTokenizer:
    """The `given` tokenizer, for the model whose `own` it replaces.

    It gets each special token of the model's that it has neither by role nor by name, so that the model's rows can
    still be laid out. The model's conventions stay, in the new ids.
    """
    backend = Tokenizer.from_str(given.backend.to_str())
    declare_roles(backend, roles_of(given.backend))
    matched = _special_ids(own, ModelTokenizer(backend))
    if lacking := [own.backend.id_to_token(index) for index in sorted(own.vocabulary.special - matched.keys())]:
        backend.add_special_tokens(lacking)
        logger.info("The new tokenizer gets %d special tokens of the model's, such as %s.", len(lacking), lacking[0])
        matched = _special_ids(own, ModelTokenizer(backend))
    roles = {role: matched[index] for role, index in roles_of(own.backend).items()} | roles_of(given.backend)
    declare_roles(backend, roles)
    tokenizer = ModelTokenizer(backend)
    if not own.conventions:
        return tokenizer
    return ModelTokenizer(backend, conventions=_translated(own, tokenizer, matched, given.conventions))


def _special_ids(old: ModelTokenizer, new: ModelTokenizer) -> dict[int, int]:
    """By its old id, each special token's new one: the same if it has stayed, or else by role, or else by name."""
    old_roles, new_roles = roles_of(old.backend), roles_of(new.backend)
    namesakes = {
        index: new.backend.token_to_id(old.backend.id_to_token(index) or "") for index in old.vocabulary.special
    }
    by_name = {
        index: found for index, found in namesakes.items() if found is not None and found in new.vocabulary.special
    }
    # One token may have several roles, as GPT-2's has. The end of a text then counts.
    shared = (role for role in ROLES if role in old_roles and role in new_roles)
    by_role = {old_roles[role]: new_roles[role] for role in sorted(shared, key=lambda role: role == "eos")}
    return by_name | by_role | {index: index for index, found in by_name.items() if found == index}


def _translated(
    old: ModelTokenizer, new: ModelTokenizer, special: Mapping[int, int], offered: Conventions | None
) -> Conventions:
    own = old.conventions
    assert own
    roles = {f"{role}_token": new.backend.id_to_token(index) for role, index in roles_of(new.backend).items()}
    settings = own.tokenizer_config | {
        key: name for key, name in roles.items() if key != "unk_token" or key in own.tokenizer_config
    }
    if keeps_ids(old.backend, new.backend):
        return own.model_copy(update={"tokenizer_config": settings})
    old_roles, new_roles = roles_of(old.backend), roles_of(new.backend)

    def moved(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [special[index] for index in value if index in special]
        role = key.removesuffix("_token_id")
        return new_roles[role] if role in old_roles and value == old_roles[role] else special.get(value)

    def in_new_ids(values: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in values.items() if key not in _OF_ORDINARY_TOKENS}
        return kept | {key: moved(key, value) for key, value in kept.items() if key.endswith("_token_id")}

    names = ((old.backend.id_to_token(a), new.backend.id_to_token(b)) for a, b in special.items())
    renamed = {before for before, after in names if before and before != after}
    if any(name in str(settings.get("chat_template")) for name in renamed):
        logger.warning("The model's chat template is dropped: the new tokenizer has other names for its tokens.")
        del settings["chat_template"]
    for key, value in settings.items():  # Its other special tokens, which must not come back under their old names.
        if key.endswith("special_tokens") and isinstance(value, list):
            settings[key] = [name for name in value if name not in renamed]
    # A template may put one token, such as GPT-2's, both before and after a text. Its place tells which role it has.
    single, pair = (_template_in(each, special, old_roles.get("bos"), new_roles.get("bos")) for each in own.template)
    return Conventions(
        template=(single, pair),
        tokenizer_config=settings,
        token_ids=in_new_ids(own.token_ids),
        generation_config=in_new_ids(own.generation_config),
        longest_row=own.longest_row,
        trimming=offered.trimming if offered else None,
    )


def _template_in(template: str, special: Mapping[int, int], old_start: int | None, new_start: int | None) -> str:
    def moved(token: re.Match[str]) -> str:
        index = int(token[1])
        opens = token.start() == 0 and index == old_start
        return f"{{{new_start if opens else special[index]}}}"

    return re.sub(r"{(\d+)}", moved, template)


def within(tokenizer: ModelTokenizer, rows: int) -> ModelTokenizer:
    """Without the tokens for which a model of so many rows has none, as when they were saved into its folder."""
    if tokenizer.vocabulary.size <= rows:
        return tokenizer
    description = json.loads(tokenizer.backend.to_str()) | {"post_processor": None}
    description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < rows]
    model = description["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = model["vocab"][:rows]
    else:
        kept = model["vocab"] = {token: index for token, index in model["vocab"].items() if index < rows}
        prefix = model.get("continuing_subword_prefix") or ""
        merges = model.get("merges", ())
        model["merges"] = [[a, b] for a, b in merges if a in kept and b in kept and a + b.removeprefix(prefix) in kept]
    backend = parse_tokenizer(json.dumps(description), "the model's tokenizer")
    declare_roles(backend, {role: index for role, index in roles_of(tokenizer.backend).items() if index < rows})
    return replace(tokenizer, backend=backend)


def token_sources(old: ModelTokenizer, new: ModelTokenizer) -> TokenSources:
    """A token that both have keeps its row. Any other starts from the pieces that the old tokenizer cuts it into."""
    before, after = old.vocabulary, new.vocabulary
    old_ids, is_extension = old.backend.get_vocab(), keeps_ids(old.backend, new.backend)
    if is_extension:
        changed = sorted(set(new.backend.get_vocab().values()) - set(old_ids.values()))
    else:
        changed = list(range(after.size))
    old_roles, new_roles = roles_of(old.backend), roles_of(new.backend)
    special = {b: a for a, b in _special_ids(old, new).items()} if not is_extension else {}
    special |= {
        index: old_roles[role] for role, index in new_roles.items() if role in old_roles and index not in special
    }
    # Where a byte and a piece have the same spelling, the piece has the later id.
    by_spelling = {before.spellings[index]: index for index in before.ordinary.tolist()}
    cut, pieces = _cutter(old.backend), dict[int, tuple[int, ...]]()
    for index in changed:
        spelling, namesake = after.spellings[index], old_ids.get(new.backend.id_to_token(index) or "")
        if index in special:
            pieces[index] = (special[index],)
        elif index in after.special:
            pieces |= {} if is_extension else {index: ()}
        elif namesake is not None and namesake not in before.special and before.spellings[namesake] == spelling:
            pieces[index] = (namesake,)
        else:
            pieces[index] = (by_spelling[spelling],) if spelling in by_spelling else cut(spelling)
    if count := sum(len(each) > 1 for each in pieces.values()):
        logger.info(f"Of {after.size:,} tokens, {count:,} start as the mean of the old ones that spell them.")
    unknown = {before.named.get("unk")}
    unspelled = frozenset(index for index in pieces.keys() - after.special if set(pieces[index]) <= unknown)
    if unspelled:
        logger.info(f"The old tokenizer cannot spell {len(unspelled):,} of the new tokens. They start with noise.")
    return TokenSources(pieces, is_extension, unspelled)


def _cutter(tokenizer: Tokenizer) -> Callable[[bytes], tuple[int, ...]]:
    """Cuts bytes into tokens as they are: it keeps a leading space, adds none, and takes parts of characters."""
    notation, model = Notation.of(tokenizer), tokenizer.model

    def normalized(text: str) -> str:
        """A normalizer may put a space before a text, or take one away."""
        result: str = tokenizer.normalizer.normalize_str(f"a{text}a") if tokenizer.normalizer else f"a{text}a"
        return inner[1] if (inner := re.search("a(.*)a", result, re.DOTALL)) else text

    def of_text(text: str) -> list[int]:
        if not isinstance(model, models.WordPiece):
            return [token.id for token in model.tokenize(notation.written(text))]
        words = (
            [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
            if tokenizer.pre_tokenizer
            else text.split()
        )
        continues = bool(words) and not text[0].isspace() and text[0].isalnum()
        first = _continuation(tokenizer, words.pop(0), notation.continuing) if continues else []
        return first + [token.id for word in words for token in model.tokenize(word)]

    def cut(spelling: bytes) -> tuple[int, ...]:
        # Bytes that are no whole character come out as the surrogates from U+DC80 on.
        parts = re.split("([\udc80-\udcff]+)", spelling.decode(errors="surrogateescape"))
        parts[::2] = map(normalized, parts[::2])
        if notation.byte_level:
            return tuple(of_text("".join(parts)))
        ids: list[int | None] = []
        for index, part in enumerate(parts):
            stray = (tokenizer.token_to_id(f"<0x{ord(each) - 0xDC00:02X}>") for each in part)
            ids += stray if index % 2 else of_text(part) if part else ()
        return tuple(index for index in ids if index is not None)

    return cut


def _continuation(tokenizer: Tokenizer, word: str, prefix: str) -> list[int]:
    """WordPiece's cut of the rest of a word: the longest piece first. It ends where there is none."""
    for stop in range(len(word), 0, -1):
        if (index := tokenizer.token_to_id(prefix + word[:stop])) is not None:
            return [index, *_continuation(tokenizer, word[stop:], prefix)]
    return []
