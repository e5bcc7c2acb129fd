"""Examples a second on one core at length 512, keying of the generator included."""

import time
from dataclasses import replace

import numpy as np

from benchmarks.common import made_up_text, print_table
from maskwork.config import FAMILIES, ModelSettings, ObjectiveConfig
from maskwork.data_pipeline.keyed_random import KeyedGenerator
from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.tokenizer.additions import with_tokens
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.data_pipeline.tokenizer.training import train_tokenizer
from maskwork.data_pipeline.tokenizer.vocabulary import vocabulary_of
from maskwork.models import get_model_spec, resolve_model
from maskwork.objectives import OBJECTIVES, ObjectiveContext, Window, build_objectives
from maskwork.rows.packing import Text

EXAMPLES = 3000
VARIANTS = [
    *({"name": name} for name in OBJECTIVES if name not in ("mixture", "bidirectional_lm")),
    {"name": "masked_lm", "whole_word": True, "next_sentence": True},
]


def main() -> None:
    pieces = [Piece(made_up_text(300_000), True)]
    tokenizer = train_tokenizer([pieces[0].text], 8000)
    tokenizer = with_tokens(TokenizerBundle(tokenizer), ["fim"]).tokenizer
    encoder = TextTokenizer(tokenizer)
    generator = KeyedGenerator()
    rows = []
    text = encoder.assemble(pieces, encoder.tokenize(pieces))
    text = replace(text, tokens=text.tokens.astype(np.int64))

    def elsewhere(length: int, remembered: int, draw: float) -> Text:
        return text.cut(len(text) - length, len(text))

    for settings in VARIANTS:
        kind = OBJECTIVES[str(settings["name"])].makes
        family = next(name for name in FAMILIES if kind in get_model_spec(name).row_kinds)
        model = resolve_model(ModelSettings(family=family, vocab_size=tokenizer.get_vocab_size()), 512)
        rates = []
        for choice in build_objectives(
            ObjectiveContext(512, vocabulary_of(tokenizer), model), ObjectiveConfig(**settings)
        ):
            started = time.process_time()
            for index in range(EXAMPLES):
                part = text.cut(9 * index, 9 * index + choice.objective.window)
                choice.objective(
                    Window(
                        part.tokens, part.starts, backward=choice.objective.reads_backward(index), elsewhere=elsewhere
                    ),
                    generator(index),
                )
            rates.append(EXAMPLES / (time.process_time() - started))
        rows.append(
            {
                "Objective": ", ".join(value if key == "name" else key for key, value in settings.items()),
                "Examples a second (slowest part)": f"{min(rates):,.0f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
