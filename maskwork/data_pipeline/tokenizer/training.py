"""Training a tokenizer."""

from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from maskwork.data_pipeline.tokenizer.loading import parse_tokenizer
from maskwork.data_pipeline.tokenizer.vocabulary import MODES
from maskwork.errors import UserError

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
