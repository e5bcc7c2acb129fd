"""Describing a tokenizer to objectives: its special tokens, and the bytes that each token stands for."""

from functools import cache, partial
from itertools import count, takewhile

import numpy as np
from tokenizers import Tokenizer, decoders, models

from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.data_pipeline.tokenizer.roles import roles_of
from maskwork.rows import Vocabulary

MODES = ("[NLU]", "[NLG]", "[S2S]")
FIM = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
_QWEN_FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")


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
        spellings=_spellings(tokenizer, ids),
        fim=group(FIM) or group(_QWEN_FIM),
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
