"""Training, loading and describing tokenizers."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from maskwork.data_pipeline.tokenizer.published import PROBES, SETTINGS_FILES, load_published
from maskwork.data_pipeline.tokenizer.roles import declare_roles, declared_roles, roles_of
from maskwork.errors import UserError
from maskwork.io.hub import locate
from maskwork.objectives import Vocabulary

MODES = ("[NLU]", "[NLG]", "[S2S]")
FIM = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
_QWEN_FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
SPECIAL_TOKENS = (
    "<pad>",
    "</s>",
    "<unk>",
    "<s>",
    "<cls>",
    "<sep>",
    "<mask>",
    *MODES,
    *(f"<extra_id_{n}>" for n in range(128)),
)
SMALLEST = len(SPECIAL_TOKENS) + 256
"""The size of a trained tokenizer that has no merges."""

_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model")
_IDEOGRAPHS = r"\p{Han}\p{Hiragana}\p{Katakana}"
# No merge crosses the end of one of these: an ideograph, a word, a number, punctuation or spaces.
_WORDS = rf"[{_IDEOGRAPHS}]| ?[\p{{L}}\p{{M}}&&[^{_IDEOGRAPHS}]]+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"


def train_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """Byte-level BPE: lossless in any script, and the same every time."""
    if size < SMALLEST:
        raise UserError(
            f"A vocabulary needs at least {SMALLEST} entries, for the bytes and special tokens; not {size}."
        )
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=as_bytes.alphabet(),
        show_progress=False,
        max_token_length=64,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return parse_tokenizer(tokenizer.to_str(), "the trained tokenizer")


def parse_tokenizer(description: str | bytes, origin: str) -> Tokenizer:
    """A tokenizer that adds nothing to a text, and neither pads nor truncates it."""
    try:
        settings = json.loads(description) | {"padding": None, "truncation": None}
        tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(settings))
    except Exception as error:  # the library raises bare exceptions
        raise UserError(f"{origin} is not a readable tokenizer: {error}") from error
    declare_roles(tokenizer, declared_roles(tokenizer))
    return tokenizer


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in _FILES)


def is_published(folder: Path) -> bool:
    """Whether transformers must load this folder's tokenizer. Runs and corpora have a tokenizer.json that says all."""
    return not (folder / "tokenizer.json").is_file() or any((folder / file).is_file() for file in SETTINGS_FILES)


def require_tokenizer(folder: Path, name: str | Path) -> None:
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no tokenizer that can be used: none of {', '.join(_FILES)}.")


def tokenizer_folder(name: str | Path) -> Path | None:
    """The folder that holds the tokenizer of this name; None if the name is that of a file that stands alone."""
    path = Path(name)
    if not path.is_file():
        return locate(str(name), weights=False)
    return path.parent if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file() else None


def load_tokenizer(name: str | Path) -> Tokenizer:
    """From a tokenizer.json, a folder (prepared, exported or a run's) or a Hugging Face name."""
    if not (folder := tokenizer_folder(name)):
        return parse_tokenizer(Path(name).read_bytes(), str(name))
    require_tokenizer(folder, name)
    if is_published(folder):
        return load_published(folder)[0]
    return parse_tokenizer((folder / "tokenizer.json").read_bytes(), str(folder / "tokenizer.json"))


def same_ids(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether text that one has tokenised will do for the other. Their settings may be spelled differently.

    Either may have more special tokens after its last id in common with the other, since a corpus holds none.
    """
    size = min(first.get_vocab_size(), second.get_vocab_size())

    def behaviour(tokenizer: Tokenizer) -> object:
        merges = json.loads(tokenizer.to_str())["model"].get("merges")
        extra = {
            index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special and index >= size
        }
        ids = {token: index for token, index in tokenizer.get_vocab().items() if index not in extra}
        return ids, merges, [tokenizer.encode(text).ids for text in PROBES]

    return behaviour(first) == behaviour(second)


def fingerprint(tokenizer: Tokenizer) -> str:
    """A hash that names a tokenizer's prepared text. Runs store it, so it must not change."""
    settings = json.loads(tokenizer.to_str())
    essentials = [sorted(tokenizer.get_vocab().items()), settings["model"].get("merges"), settings["normalizer"]]
    return hashlib.sha256(json.dumps(essentials, sort_keys=True).encode()).hexdigest()


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    """What objectives need to know of a tokenizer."""
    ids = tokenizer.get_vocab()
    named = roles_of(tokenizer)
    if "sep" in named:
        named.setdefault("eos", named["sep"])  # BERT's tokenizers end a document with [SEP].
    if list(named.values()).count(named.get("unk", -1)) > 1:
        del named["unk"]  # GPT-2's names its end token here, though it can spell anything.
    mark = "" if "<extra_id_0>" in ids else "▁"  # mT5's sentinels are ordinary pieces, each the start of a word.
    sentinels = tuple(ids[name] for name in takewhile(ids.__contains__, (f"{mark}<extra_id_{n}>" for n in count())))
    added = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}

    def group(tokens: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(ids[token] for token in tokens) if all(token in ids for token in tokens) else ()

    for_corpus = cache(lambda: corpus_tokenizer(tokenizer))
    return Vocabulary(
        size=max(ids.values()) + 1,
        special=frozenset({*added, *named.values(), *sentinels}),
        named=named,
        sentinels=sentinels,
        modes=group(MODES),
        spellings=_spellings(tokenizer, ids),
        fim=group(FIM) or group(_QWEN_FIM),
        encode=lambda text: np.array(for_corpus().encode(text, add_special_tokens=False).ids, np.int64),
        decode=lambda tokens: tokenizer.decode(np.asarray(tokens).tolist(), skip_special_tokens=False),
    )


def corpus_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """A copy for which a special token's spelling is ordinary text. In a prompt it is the token."""
    copy: Tokenizer = Tokenizer.from_str(tokenizer.to_str())
    copy.encode_special_tokens = True
    return copy


def _spellings(tokenizer: Tokenizer, ids: dict[str, int]) -> tuple[bytes, ...]:
    """The UTF-8 bytes of the text that each token stands for. One that starts a word starts with a space."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    # Byte-level vocabularies write the other bytes as the characters from 256 on.
    to_bytes = {256 + index: byte for index, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
    word_pieces = isinstance(tokenizer.model, models.WordPiece)
    spellings = [b""] * (max(ids.values()) + 1)
    for token, index in ids.items():
        if byte_level:
            spellings[index] = token.translate(to_bytes).encode("latin-1", "replace")
        elif word_pieces:
            spellings[index] = (token.removeprefix("##") if token.startswith("##") else f" {token}").encode()
        else:
            spellings[index] = token.replace("▁", " ").encode()
    return tuple(spellings)
