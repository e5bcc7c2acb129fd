"""Small tokenizers of each kind, trained on English by the libraries' own trainers, and text in other languages."""

import functools
import io
import random

import sentencepiece
from tokenizers import Tokenizer, implementations

from tests.corpus import documents

KINDS = {
    "byte-level": implementations.ByteLevelBPETokenizer,
    "characters": implementations.CharBPETokenizer,
    "wordpiece": implementations.BertWordPieceTokenizer,
    "unigram": implementations.SentencePieceUnigramTokenizer,
}
_WORDS = "книга библиотека город большой читает новый студент музыка 长江 英雄 天下 滚滚 东逝水 général préfère".split()


def foreign(count=300, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS, k=12)) + "." for _ in range(count)]


@functools.cache
def trained(kind):
    """As the tokenizers library has it, with two added tokens after its model's."""
    tokenizer = KINDS[kind]()
    options = {"unk_token": "<unk>", "special_tokens": ["<unk>"]} if kind == "unigram" else {}
    tokenizer.train_from_iterator(documents()[:12], vocab_size=400, show_progress=False, **options)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.add_tokens(["Kellynch"])
    return Tokenizer.from_str(tokenizer.to_str())


def sentencepiece_model(path, **options):
    lines, model = [line for text in documents()[:12] for line in text.splitlines() if line.strip()], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=500, num_threads=1, minloglevel=2, **options
    )
    path.write_bytes(model.getvalue())
    return path
