"""Training, loading and describing tokenizers."""

import hashlib
import json
from collections.abc import Iterable
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from maskwork.errors import UserError
from maskwork.io.hub import locate
from maskwork.objectives import Vocabulary

MODES = ("[NLU]", "[NLG]", "[S2S]")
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

_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
# The usual spellings of the special token for each role, in order of preference.
_ROLES = {
    "pad": ("<pad>", "[PAD]"),
    "eos": ("</s>", "<|endoftext|>", "<eos>"),
    "cls": ("<cls>", "[CLS]"),
    "sep": ("<sep>", "[SEP]"),
    "mask": ("<mask>", "[MASK]"),
    "unk": ("<unk>", "[UNK]"),
}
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
    """A tokenizer that adds nothing to a text, and reads a special token's spelling as ordinary text."""
    try:
        settings = json.loads(description) | {"post_processor": None, "padding": None, "truncation": None}
        tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(settings))
    except Exception as error:  # the library raises bare exceptions
        raise UserError(f"{origin} is not a readable tokenizer: {error}") from error
    tokenizer.encode_special_tokens = True
    return tokenizer


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in _FILES)


def load_tokenizer(name: str | Path) -> Tokenizer:
    """From a tokenizer.json, a folder (prepared, exported or a run's) or a Hugging Face name."""
    if Path(name).is_file():
        return parse_tokenizer(Path(name).read_bytes(), str(name))
    folder = locate(str(name), weights=False)
    if (folder / "tokenizer.json").is_file():
        return load_tokenizer(folder / "tokenizer.json")
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no tokenizer: none of {', '.join(_FILES)}.")
    return _convert_older_files(folder)


def _convert_older_files(folder: Path) -> Tokenizer:
    import transformers

    options: dict[str, Any] = {}
    loader: Any = transformers.AutoTokenizer
    if (folder / "vocab.txt").is_file() and not (folder / "tokenizer_config.json").is_file():
        entries = (folder / "vocab.txt").read_text("utf-8").split("\n")
        loader = transformers.BertTokenizer
        options = {"do_lower_case": "A" not in entries}
    try:
        converted = loader.from_pretrained(folder, trust_remote_code=False, **options).backend_tokenizer
    except Exception as error:  # each tokenizer class has its own kinds
        raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
    return parse_tokenizer(converted.to_str(), str(folder))


def fingerprint(tokenizer: Tokenizer) -> str:
    """Equal for tokenizers that give the same ids."""
    settings = json.loads(tokenizer.to_str())
    essentials = [sorted(tokenizer.get_vocab().items()), settings["model"].get("merges"), settings["normalizer"]]
    return hashlib.sha256(json.dumps(essentials, sort_keys=True).encode()).hexdigest()


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    """What objectives need to know of a tokenizer."""
    ids = tokenizer.get_vocab()
    named = {role: ids[name] for role, names in _ROLES.items() for name in reversed(names) if name in ids}
    sentinels = tuple(ids[name] for name in takewhile(ids.__contains__, (f"<extra_id_{n}>" for n in count())))
    added = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    return Vocabulary(
        size=max(ids.values()) + 1,
        special=frozenset({*added, *named.values(), *sentinels}),
        named=named,
        sentinels=sentinels,
        modes=tuple(ids[mode] for mode in MODES) if all(mode in ids for mode in MODES) else (),
        spellings=_spellings(tokenizer, ids),
    )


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
