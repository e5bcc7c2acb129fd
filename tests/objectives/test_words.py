from dataclasses import replace

import numpy as np
import pytest

from maskwork.batch import Example, Tokens
from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError
from maskwork.objectives import Window
from maskwork.objectives.words import WordSplitter
from maskwork.rows.words import SPECIAL_WORDS, spell
from tests.objectives.support import choices, example_of


def encoded(corpus, text):
    tokenizer = ModelTokenizer.load(corpus)
    pieces = [Piece(text, True)]
    encoder = TextTokenizer(tokenizer.backend)
    return tokenizer.vocabulary, encoder.assemble(pieces, encoder.tokenize(pieces))


def test_the_published_spelling():
    assert spell(["é".encode()], 50).tolist() == [[258, 195, 169, 259] + [260] * 46]
    assert spell([*SPECIAL_WORDS[:2], b"<S>", b"abcdefgh"], 6).tolist() == [
        [258, 256, 259, 260, 260, 260],
        [258, 257, 259, 260, 260, 260],
        [258, 60, 83, 62, 259, 260],
        [258, 97, 98, 99, 100, 259],
    ]


def test_words_and_sentences_in_any_script(corpus):
    vocabulary, text = encoded(corpus, "A naïve zebra, it ran.\nThen 滚滚长江 flows\n\nПривет мир")
    found = WordSplitter(vocabulary.spellings)(text)
    words = [("|" if opens else "") + word.decode() for word, opens in zip(found.spellings, found.opens, strict=True)]
    assert " ".join(words) == "|A naïve zebra , it ran . |Then 滚 滚 长 江 flows |Привет мир"


@pytest.mark.parametrize("backward", [False, True])
def test_consecutive_rows_continue_each_other(corpus, backward):
    vocabulary, text = encoded(corpus, "The quick fox ran far. It hid. " * 30)
    words = (*SPECIAL_WORDS, *b"The quick fox ran far . It hid".split())
    objective = choices("elmo", 7, replace(vocabulary, words=words))[0].objective
    cursor, inputs, labels = 0, [], []
    for _ in range(8):
        start = len(text) - cursor - objective.window if backward else cursor
        part = text.cut(start, start + objective.window)
        window = Window(part.tokens, part.starts, backward=backward)
        example = objective(window, np.random.default_rng(0))
        assert 6 <= len(example.labels) <= 7
        inputs += [spell(words, 50).tolist().index(row) for row in example.inputs.characters.tolist()]
        labels = labels + example.labels.tolist()
        assert example.consumed == objective.advance(window)
        cursor = cursor + example.consumed
    cycle = ". hid It </S> . far ran fox quick The </S> " if backward else "The quick fox ran far . <S> It hid . <S> "
    assert (cycle * 6).startswith(" ".join(words[index].decode().strip() for index in inputs))
    opening, closing = (1, 0) if backward else (0, 1)
    assert labels[:-1] == [closing if word == opening else word for word in inputs[1:]]


def test_only_training_clears_the_state_within_a_document(corpus):
    vocabulary, text = encoded(corpus, "The quick fox ran far. It hid. " * 30)
    objective = choices("elmo", 7, vocabulary)[0].objective
    for history, held_out, kept in ((500, False, 500), (900, False, 0), (900, True, 900)):
        window = Window(text.tokens, text.starts, history=history, held_out=held_out, row=5)
        assert objective(window, np.random.default_rng(0)).history == kept


def one_word(window, rng, vocabulary, characters):
    return Example(Tokens([0], characters=[characters]), [0], [3])


def test_the_characters_of_a_users_objective_are_checked():
    def example(characters):
        return example_of(choices("elmo", 7, name=f"{__name__}:one_word", characters=characters)[0].objective)[1]

    assert example([260] * 50).inputs.characters.shape == (1, 50)
    for characters, message in (([261] * 50, "runs from 0 to 260"), ([0.5] * 50, "fractions"), ([1], "of shape")):
        with pytest.raises(UserError, match=message):
            example(characters)
