"""Tokenising each distinct word once gives the tokenizer's own ids."""

import functools
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from maskwork.data_pipeline.prepare import text_tokenizer
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.tokenizer.training import train_tokenizer
from tests.corpus import documents

BY_WORD = ("ours", "word pieces", "unigram")
WHOLE = ("tokens of several words", "a space before each text", "a token that takes the next space")
PARTS = [
    " the",
    " of the",
    " statement",
    "The",
    " ",
    "\n",
    "\t",
    ".",
    " 12",
    " é",
    "\u0301",
    " Мир",
    "长",
    "\0",
    " <x>",
]


@functools.cache
def encoder(kind):
    texts, quiet = documents()[:20], {"vocab_size": 600, "show_progress": False}
    if kind == "word pieces":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        tokenizer.train_from_iterator(texts, trainers.WordPieceTrainer(special_tokens=["[UNK]"], **quiet))
    elif kind in ("unigram", "a space before each text"):
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC() if kind == "unigram" else normalizers.Prepend("▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.train_from_iterator(
            texts, trainers.UnigramTrainer(special_tokens=["<unk>"], unk_token="<unk>", **quiet)
        )
    elif kind == "tokens of several words":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(use_regex=False), decoders.ByteLevel()
        tokenizer.train_from_iterator(texts, trainers.BpeTrainer(**quiet))
    else:
        tokenizer = train_tokenizer(texts, 600)
        tokenizer.add_tokens([AddedToken("<x>", rstrip=kind != "ours")])
    return tokenizer, text_tokenizer.TextTokenizer(tokenizer)


@pytest.mark.parametrize("kind", BY_WORD + WHOLE)
@given(st.lists(st.lists(st.sampled_from(PARTS) | st.text(max_size=3)).map("".join), min_size=1, max_size=4))
def test_the_ids_are_the_tokenizers_own(kind, texts):
    tokenizer, ours = encoder(kind)
    with mock.patch.multiple(text_tokenizer, _CHARACTERS_PER_NEW_WORD=0, _MOST_CACHED_WORDS=40):
        tokens, sizes, _ = ours.tokenize([Piece(text, True) for text in texts])
    expected = [tokenizer.encode(text).ids for text in texts]
    assert (tokens.tolist(), sizes) == ([token for row in expected for token in row], list(map(len, expected)))
    assert bool(ours._by_word) == (kind in BY_WORD)
