import numpy as np

from maskwork.config import ModelSettings, ObjectiveConfig
from maskwork.models import resolve_model
from maskwork.objectives import ObjectiveContext, Window, build_objectives
from maskwork.rows import Vocabulary
from maskwork.rows.packing import DOCUMENT, SENTENCE, WORD, Text

PAD, EOS, CLS, SEP, MASK = range(5)
FIRST_TEXT = 200
VOCABULARY = Vocabulary(
    size=4000,
    special=frozenset(range(FIRST_TEXT)),
    named={"pad": PAD, "eos": EOS, "cls": CLS, "sep": SEP, "mask": MASK},
    sentinels=tuple(range(10, 138)),
    modes=(5, 6, 7),
)


def choices(family, length, vocabulary=VOCABULARY, **objective):
    model = resolve_model(ModelSettings(family=family, vocab_size=vocabulary.size), length)
    return build_objectives(ObjectiveContext(length, vocabulary, model), ObjectiveConfig(**objective))


def window_for(objective, seed=0, backward=False, history=0, documents=0.0):
    """Every token differs, and they count up, so a test can tell where each came from."""
    rng = np.random.default_rng(seed)
    size, offset = 3600, 1800
    draws = rng.random(size)
    starts = (draws < 0.7) * WORD + (draws < 0.1) * SENTENCE + (draws < documents) * DOCUMENT
    corpus = Text(np.arange(FIRST_TEXT, FIRST_TEXT + size), starts.astype(np.uint8))
    text = corpus.cut(offset, offset + objective.window)

    def elsewhere(length, remembered, draw):
        return corpus.cut(int(draw * 100), int(draw * 100) + length)

    ends = bool(starts[offset + objective.window] & DOCUMENT)
    return Window(text.tokens, text.starts, ends, history, backward, elsewhere=elsewhere)


def example_of(objective, seed=0, **options):
    window = window_for(objective, seed, **options)
    return window, objective(window, np.random.default_rng(seed))
