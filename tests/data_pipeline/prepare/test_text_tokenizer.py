"""Tokenising each distinct word once, and a long document in pieces, gives the tokenizer's own ids."""

import functools
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from maskwork.data_pipeline.origins import Origin
from maskwork.data_pipeline.prepare import text_tokenizer
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.readers import documents as reading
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
        # Sums of these scores are exact. Otherwise rounding would choose between equally good cuts of "*****".
        trained = json.loads(tokenizer.to_str())["model"]
        tokenizer.model = models.Unigram(
            [(x, round(64 * score) / 64) for x, score in trained["vocab"]], trained["unk_id"]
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
        tokens, sizes, *_ = ours.tokenize([Piece(text, True) for text in texts])
    expected = [tokenizer.encode(text).ids for text in texts]
    assert (tokens.tolist(), sizes) == ([token for row in expected for token in row], list(map(len, expected)))
    assert bool(ours._by_word) == (kind in BY_WORD)


_SPACES = normalizers.Replace(" ", "▁")
SETTINGS = {
    "Llama 2's": (normalizers.Sequence([normalizers.Prepend("▁"), _SPACES]), None),
    "Gemma's": (_SPACES, None),
    "a space before the first word": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "a space before any word": (normalizers.NFKC(), pre_tokenizers.Metaspace()),
    "stripped": (normalizers.Strip(), pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "bytes after a space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "two words replaced": (normalizers.Replace("the statement", "it"), pre_tokenizers.Whitespace()),
    "a pattern replaced": (normalizers.Replace(Regex(r"(?<=12 )the"), "it"), pre_tokenizers.Whitespace()),
    "digits in threes": (None, pre_tokenizers.Split(Regex(r"\d{1,3}| ?\w+"), "isolated")),
    "fixed lengths": (None, pre_tokenizers.FixedLength(7)),
}


@functools.cache
def with_settings(name):
    if name not in SETTINGS:
        return encoder(name)
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = SETTINGS[name]
    lines = [*"".join(documents()[:5]).splitlines(), *["".join(PARTS), "1234" * 3, "长江，" * 3] * 9]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer, text_tokenizer.TextTokenizer(tokenizer)


def ids_in_pieces(ours, text, **limits):
    with (
        mock.patch.object(reading, "PIECE", 24),
        mock.patch.multiple(text_tokenizer, _CHARACTERS_PER_NEW_WORD=0, **limits),
    ):
        pieces = list(ours.recut(reading.pieces_of([text], Origin("file", "1"))))
        return ours.assemble(pieces, ours.tokenize(pieces)).tokens.tolist(), pieces


@pytest.mark.parametrize("name", [*SETTINGS, *BY_WORD, *WHOLE])
@given(st.lists(st.sampled_from([*PARTS, "长江，", "1234" * 9]), min_size=8, max_size=60).map("".join))
def test_a_document_in_pieces_has_the_ids_of_the_whole(name, text):
    tokenizer, ours = with_settings(name)
    assert ids_in_pieces(ours, text)[0] == tokenizer.encode(text).ids


@pytest.mark.parametrize("name", ["Llama 2's", "a space before the first word", "stripped", *WHOLE])
def test_one_too_long_to_tokenise_at_once_is_cut_where_a_token_ends(name):
    (tokenizer, ours), text = with_settings(name), "".join(documents()[:3])
    ids, pieces = ids_in_pieces(ours, text, _LONGEST_UNCUT=300)
    assert ids == tokenizer.encode(text).ids and max(len(piece.text) for piece in pieces) < 1000
