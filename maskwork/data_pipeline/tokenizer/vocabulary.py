"""Describing a tokenizer to objectives: its special tokens, and the bytes that each token stands for."""

import json
import re
from dataclasses import dataclass
from functools import cache, partial
from itertools import count, takewhile

import numpy as np
from tokenizers import Tokenizer, models

from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.data_pipeline.tokenizer.roles import roles_of
from maskwork.rows import Vocabulary

MODES = ("[NLU]", "[NLG]", "[S2S]")
FIM = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
PSEUDO = ("<pseudo>",)
_QWEN_FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
"""How SentencePiece names a byte that is no piece."""
_SUBSTITUTE = "\x1a"
"""ASCII's character for one that is not known. The unknown token is spelled so, and stays within its word."""
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_TO_BYTES = {256 + index: byte for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}
"""Byte-level vocabularies write the bytes that are not printable as the characters from 256 on."""
_FROM_BYTES = {byte: code for code, byte in _TO_BYTES.items()}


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
    if ids.get("<eod>") in added:
        named["eod"] = ids["<eod>"]

    def group(tokens: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(ids[token] for token in tokens) if all(token in ids for token in tokens) else ()

    for_corpus = cache(lambda: corpus_tokenizer(tokenizer))
    return Vocabulary(
        size=max(ids.values()) + 1,
        special=frozenset({*added, *named.values(), *sentinels}),
        named=named,
        sentinels=sentinels,
        modes=group(MODES),
        spellings=_spellings(tokenizer, ids, named.get("unk")),
        fim=group(FIM) or group(_QWEN_FIM),
        pseudo=group(PSEUDO),
        encode=lambda text: np.array(for_corpus().encode(text, add_special_tokens=False).ids, np.int64),
        decode=lambda tokens: tokenizer.decode(np.asarray(tokens).tolist(), skip_special_tokens=False),
        encode_prompts=partial(encode, tokenizer),
        name_of=tokenizer.id_to_token,
    )


def corpus_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """A copy for which a special token's spelling is ordinary text. In a prompt it is the token."""
    copy: Tokenizer = Tokenizer.from_str(tokenizer.to_str())
    copy.encode_special_tokens = True
    return copy


@dataclass(frozen=True)
class Notation:
    """How a tokenizer's model writes text in its tokens."""

    byte_level: bool
    """Whether each byte is one printable character."""
    byte_fallback: bool
    """Whether a token such as <0xC3> is that byte."""
    space: str
    """What stands for a space, such as SentencePiece's ▁."""
    continuing: str
    """What a token begins with if it continues a word, such as WordPiece's ##."""
    ending: str
    """What a token ends in if it ends a word, such as </w>."""
    whole_words: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Notation":
        """From its decoder, or from its pre-tokenizer if it has none."""
        model, part = tokenizer.model, tokenizer.decoder or tokenizer.pre_tokenizer
        described = json.loads(part.__getstate__()) if part else {}
        steps = {
            step.get("type"): step
            for step in described.get("decoders") or described.get("pretokenizers") or [described]
        }
        return cls(
            byte_level="ByteLevel" in steps,
            byte_fallback="ByteFallback" in steps or bool(getattr(model, "byte_fallback", False)),
            space=steps.get("Metaspace", {}).get("replacement", "▁"),
            continuing=getattr(model, "continuing_subword_prefix", None) or "",
            ending=getattr(model, "end_of_word_suffix", None) or "",
            whole_words=isinstance(model, models.WordLevel),
        )

    def spelling(self, token: str) -> bytes:
        """The UTF-8 bytes of the text that a token stands for. One that starts a word starts with a space."""
        if self.byte_fallback and BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(token[3:5])
        continues = bool(self.continuing) and token.startswith(self.continuing) and token != self.continuing
        ends = bool(self.ending) and token.endswith(self.ending)
        text = token[len(self.continuing) * continues : len(token) - len(self.ending) * ends]
        if self.byte_level:
            return text.translate(_TO_BYTES).encode("latin-1", "replace") + b" " * ends
        starts = (self.continuing and not continues) or (self.whole_words and self.space not in text)
        return (" " * bool(starts) + text.replace(self.space, " ") + " " * ends).encode()

    def written(self, text: str) -> str:
        """A text as the model is given it. Under `byte_level` it may hold stray bytes, as surrogates."""
        if self.byte_level:
            return text.encode(errors="surrogateescape").decode("latin-1").translate(_FROM_BYTES)
        return text.replace(" ", self.space)


def _spellings(tokenizer: Tokenizer, ids: dict[str, int], unknown: int | None) -> tuple[bytes, ...]:
    notation, spellings = Notation.of(tokenizer), [b""] * (max(ids.values()) + 1)
    for token, index in ids.items():
        spellings[index] = notation.spelling(token)
    for index, added in tokenizer.get_added_tokens_decoder().items() if notation.byte_level else ():
        spellings[index] = added.content.encode()  # It is found in the text before that is turned into bytes.
    if unknown is not None:
        spellings[unknown] = notation.spelling(_SUBSTITUTE)
    return tuple(spellings)
