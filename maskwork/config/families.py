"""The families of models, a line each."""

from typing import NamedTuple


class Traits(NamedTuple):
    module: str
    """The file in `models/` that has its `defaults(config, length)` and `layers(make, config)`."""
    reads: tuple[str, ...]
    """The kinds of row that it trains on; each objective names the kind that it makes."""
    settings: tuple[str, ...]
    """The keys of `model` that it has, of those that not all families have."""
    optimizer: str = "adamw"


_TOKENS = ("init_std", "word_vectors")
_BERT = (*_TOKENS, "positions", "segments", "next_sentence")
_T5 = ("word_vectors", "head_size", "version", "decoder_layers", "buckets", "max_distance")
_ELMO = ("characters", "cell_clip", "projection_clip", "skip_connections", "negatives")

FAMILIES = {
    "xlnet": Traits("xlnet", ("permuted", "mixed"), (*_TOKENS, "memory", "clamp_distance")),
    "t5": Traits("t5", ("text_to_text", "mixed"), _T5, optimizer="adamw_scaled"),
    "unilm": Traits("bert", ("directed_cloze", "cloze", "mixed"), _BERT),
    "bert": Traits("bert", ("cloze", "mixed"), _BERT),
    "gpt": Traits("gpt", ("causal", "mixed"), (*_TOKENS, "positions")),
    "elmo": Traits("elmo", ("words",), _ELMO, optimizer="adagrad"),
}
