import functools
import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.tokenizer.additions import with_tokens
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.data_pipeline.tokenizer.training import train_tokenizer
from maskwork.data_pipeline.tokenizer.vocabulary import vocabulary_of
from maskwork.objectives import Window
from maskwork.objectives.infilling import Retokenizer
from tests.corpus import documents
from tests.objectives.support import choices

TEXTS = [text[: 30 + 7 * index] + " 滚滚长江🙂 <fim_middle>" for index, text in enumerate(documents()[:40])]


@functools.cache
def prepared(kind):
    if kind == "bytes":
        backend = train_tokenizer([text[:-18] for text in TEXTS], 700)
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        backend.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    tokenizer = with_tokens(ModelTokenizer(backend), ["fim", "eos"])
    pieces, encoder = [Piece(text, True) for text in TEXTS], TextTokenizer(tokenizer.backend)
    return tokenizer.vocabulary, encoder.assemble(pieces, encoder.tokenize(pieces))


def rows(kind, family, length, start, count, **settings):
    """Consecutive examples, each with the tokens that it consumed."""
    vocabulary, text = prepared(kind)
    objective = choices(family, length, vocabulary, name="fill_in_the_middle", **settings)[0].objective
    rng = np.random.default_rng(start)
    for _ in range(count):
        part = text.cut(start, start + objective.window)
        example = objective(Window(part.tokens, part.starts), rng)
        yield example, part.tokens[: example.consumed]
        start += example.consumed


def parts_of(example, vocabulary):
    """For each document: its order, its ids before, in and after the middle, and its last label."""
    prefix, suffix, middle = vocabulary.fim
    for document in np.unique(example.inputs.document):
        own = example.inputs.document == document
        ids = [token for token in example.inputs.ids[own].tolist() if token not in vocabulary.named.values()]
        if ids[0] != prefix:
            yield "plain", ids, [], [], None
            continue
        second, third = ids.index(suffix), ids.index(middle)
        order = "spm" if second == 1 else "psm"
        yield order, ids[1:second], ids[third + 1 :], ids[second + 1 : third], example.labels[own][-1]


@given(st.sampled_from(["gpt", "modernbert"]), st.integers(5, 120), st.integers(0, 2000))
def test_no_byte_is_lost_or_read_twice_and_a_middle_ends_in_the_end_token(family, length, start):
    vocabulary, _ = prepared("bytes")
    for example, consumed in rows("bytes", family, length, start, 2, fim_rate=0.7):
        restored = []
        for order, prefix, middle, suffix, last in parts_of(example, vocabulary):
            restored += prefix + middle + suffix
            assert order == "plain" or last == vocabulary.named["eos"]
        assert b"".join(vocabulary.spellings[i] for i in restored) == b"".join(
            vocabulary.spellings[i] for i in consumed
        )
        assert len(example.inputs.ids) <= length and (np.diff(example.inputs.rank) > 0).all()
        assert not set(example.labels[example.hidden].tolist()) & vocabulary.special


def test_cuts_are_uniform_over_characters_and_the_parts_are_tokenised_apart():
    vocabulary, _ = prepared("bytes")
    shares, inside_words = [], 0
    for start in range(12):
        for example, _ in rows("bytes", "gpt", 256, start, 12, fim_rate=1, spm_rate=0):
            for _, *ids, _ in list(parts_of(example, vocabulary))[1:-2]:
                texts = list(map(vocabulary.decode, ids))
                assert [vocabulary.encode(text).tolist() for text in texts] == ids and "".join(texts) in TEXTS
                shares.append(np.array(list(map(len, texts))) / len("".join(texts)))
                inside_words += bool(re.fullmatch("[a-z]{2}", texts[0][-1:] + texts[1][:1]))
    assert np.mean(shares, 0) == pytest.approx([1 / 3] * 3, abs=0.06) and inside_words > len(shares) / 4


def test_the_rates_decide_the_orders():
    vocabulary, _ = prepared("bytes")
    examples = (example for start in range(12) for example, _ in rows("bytes", "gpt", 256, start, 12, spm_rate=0.3))
    orders = [order for example in examples for order, *_ in parts_of(example, vocabulary)]
    assert [orders.count(order) / len(orders) for order in ("plain", "psm", "spm")] == pytest.approx(
        [0.5, 0.35, 0.15], abs=0.07
    )


def test_a_tokenizer_that_adds_spaces_is_cut_between_tokens():
    vocabulary, _ = prepared("pieces")
    for example, consumed in rows("pieces", "gpt", 20, 0, 10, fim_rate=1):
        assert sorted(token for token in example.inputs.ids if token not in vocabulary.special) == sorted(consumed)
        assert vocabulary.fim[0] in example.inputs.ids[:2]


@functools.cache
def byte_level(pattern):
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=as_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*TEXTS, "。the" * 200], trainer)
    return tokenizer, Retokenizer(vocabulary_of(tokenizer)), TextTokenizer(tokenizer)


@pytest.mark.parametrize(
    "pattern",
    [r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+", r"[^\n]+"],
    ids=["as Llama's", "tokens of several words"],
)
@given(
    st.lists(
        st.sampled_from([" the", " of the", " statement", "the", " ", "\n", ".", " 1234", " é", "。"]), max_size=60
    ),
    st.lists(st.floats(0, 1, exclude_max=True), min_size=2, max_size=2),
)
def test_reusing_stored_tokens_gives_what_the_tokenizer_gives(pattern, words, shares):
    tokenizer, retokenized, encoder = byte_level(pattern)
    text = "".join(words)
    pieces = [Piece(part, not index) for index, part in enumerate(re.split(r"(?<=。)(?=\w)", text))]
    tokens = encoder.assemble(pieces, encoder.tokenize(pieces)).tokens.astype(np.int64)
    cuts = (0, *(int(share * (len(text) + 1)) for share in sorted(shares)), len(text))
    expected = [tokenizer.encode(text[start:stop]).ids for start, stop in pairwise(cuts)]
    assert [part.tolist() for part in retokenized(tokens, sorted(shares))] == expected
