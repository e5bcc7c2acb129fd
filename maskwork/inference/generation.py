"""From texts to the texts that a model writes after them."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from maskwork.batch import Integers
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import DecodingConfig, GenerationConfig, ModelConfig
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.data_pipeline.tokenizer.published import GENERATION_DEFAULTS, TOKEN_IDS
from maskwork.errors import UserError
from maskwork.inference.decoding import DECODE_ADAPTERS, DecodeAdapter
from maskwork.inference.diffusion import DiffusionGenerator
from maskwork.inference.predictor import Predictor, map_in_batches
from maskwork.inference.search import check_sampling, search, warn_of_cut_prompts
from maskwork.inference.template import apply_template, num_special_tokens
from maskwork.models.registry import families_where, get_model_spec

logger = logging.getLogger(__name__)

# Our names for those of transformers' generation settings that we have.
_DECODING = {
    "num_beams": "beams",
    "no_repeat_ngram_size": "no_repeat_ngram",
    **{key: key for key in ("max_new_tokens", "length_penalty", "early_stopping", "temperature", "top_k", "top_p")},
}
_NOT_SETTINGS = {*TOKEN_IDS, "transformers_version", "use_cache", "output_attentions", "output_hidden_states"}


def warn_of_idle_options(settings: DecodingConfig) -> None:
    """Name the options that do nothing without another."""
    for needed, is_on, keys in (
        ("two or more beams", settings.beams > 1, {"length_penalty", "length_style", "early_stopping"}),
        ("no_repeat_ngram", settings.no_repeat_ngram > 0, {"repeatable"}),
    ):
        if not is_on and (idle := settings.model_dump(include=keys, exclude_defaults=True)):
            logger.warning("These options have no effect without %s: %s.", needed, ", ".join(idle))


def warn_of_own_settings(saved: SavedModel, settings: DecodingConfig) -> None:
    """Name the generation settings of a published model that this search does not follow."""
    in_use = {key: getattr(settings, name) for key, name in _DECODING.items()} | {"do_sample": settings.temperature > 0}
    differing = [
        f"{key}={value!r}"
        for key, value in saved.generation_config.items()
        if key[:1] != "_" and key not in _NOT_SETTINGS
        if value not in (None, GENERATION_DEFAULTS.get(key), in_use.get(key))
    ]
    if differing:
        logger.warning(
            "Not applying these generation settings of %s: %s. Here only the options that you give decide the search.",
            saved.name,
            ", ".join(differing),
        )


@dataclass(frozen=True)
class Generator:
    """Decoding settings that have been checked against a model, and the search that they describe."""

    model: ModelConfig
    bundle: TokenizerBundle
    settings: DecodingConfig
    rows: int = 32
    seed: int = 0
    cached: bool = True
    stops: tuple[int, ...] = ()
    """The tokens that end an output; by default the tokenizer's."""

    def __post_init__(self) -> None:
        check_sampling(self.settings)
        if self.max_prompt_len < 1:
            raise UserError(
                f"The model has {self.model.positions} positions, "
                f"too few for {self.settings.max_new_tokens} new tokens."
            )

    @property
    def _adapter(self) -> type[DecodeAdapter]:
        decoding = "causal" if self.model.causal else get_model_spec(self.model.family).decoding
        if self.model.rows.has_query_stream:
            decoding = "query_stream"
        elif self.model.rows.learns_to_write_by_masks and not decoding:
            decoding = "mask_token"
        if self.model.head == "lm" and not self.model.causal and decoding in (None, "causal"):
            if "cloze" in self.model.rows.kinds:
                raise UserError(
                    f"Generating needs a language model that predicts the next token; this {self.model.family} fills "
                    "in masks from both sides. If it was trained by masked diffusion, give --diffusion-steps."
                )
            decoding = None
        if decoding is None or self.model.head != "lm":
            raise UserError(
                f"Generating needs a language model of {', '.join(families_where(lambda spec: spec.rows.writes))}; "
                f"this is {self.model.family} with the head '{self.model.head}'."
            )
        return DECODE_ADAPTERS[decoding]

    @property
    def max_prompt_len(self) -> int:
        """What the output leaves of the model's positions. A model without a table of them has no limit."""
        adapter, vocabulary = self._adapter, self.bundle.vocabulary
        added = num_special_tokens(self.model, vocabulary, 1) if adapter.templated else adapter.special_tokens
        return (self.model.positions or sys.maxsize) - self.settings.max_new_tokens - added

    def generate(self, predictor: Predictor, prompts: Sequence[Integers]) -> list[str]:
        return [text for text, _ in self.outputs(predictor, prompts)]

    def outputs(self, predictor: Predictor, prompts: Sequence[Integers]) -> list[tuple[str, bool]]:
        """Each prompt's text, and whether the model ended it within `max_new_tokens`."""
        tokenizer, adapter, max_len = self.bundle.tokenizer, self._adapter, self.max_prompt_len
        warn_of_cut_prompts(prompts, max_len, self.model, self.settings)
        repeatable = set[int]()
        for text in self.settings.repeatable:
            repeatable.update(tokenizer.encode(text).ids[-1:], tokenizer.encode(f" {text}").ids[-1:])
        keeps_end = adapter.keeps_prompt_end or self.bundle.keeps_end
        prompts = [ids[-max_len:] if keeps_end else ids[:max_len] for ids in prompts]
        vocabulary = self.bundle.vocabulary
        if adapter.templated:
            prompts = list(map(self._templated, prompts))

        def search_batch(indices: list[int]) -> list[tuple[str, bool]]:
            model = adapter(predictor, vocabulary, [prompts[index] for index in indices], self.cached, self.stops)
            outputs = search(model, [(self.seed, index) for index in indices], self.settings, repeatable)
            hidden = model.stops & vocabulary.special
            return [
                (self.bundle.decode(ids[:-1] if ids[-1] in hidden else ids), ids[-1] in model.stops) for ids in outputs
            ]

        return map_in_batches(
            search_batch, range(len(prompts)), self.rows, lambda index: len(prompts[index]), predictor.activity
        )

    def _templated(self, prompt: Integers) -> Integers:
        """The prompt with its marks. An encoder's template closes a text, which would leave nothing to continue."""
        row = apply_template(self.model, self.bundle.vocabulary, prompt)
        if get_model_spec(self.model.family).causal:
            return row.tokens.ids
        return row.tokens.ids[: max(1, row.starts[0] + len(prompt))]


def generator_for(
    saved: SavedModel, settings: GenerationConfig, rows: int, seed: int, cached: bool
) -> Generator | DiffusionGenerator:
    """Diffusion if the settings ask for it or it is the model's only way to write, and otherwise a search."""
    model, learned = saved.config, "masked_diffusion" in saved.training.objective_parts
    if not settings.asks_for_diffusion and (model.causal or not learned):
        return Generator(model, saved.bundle, settings, rows, seed, cached, saved.stop_ids)
    if model.head != "lm" or "cloze" not in model.rows.kinds or (model.causal and not learned):
        raise UserError(
            f"The diffusion options need a language model that fills in masks from both sides, which {saved.name} "
            "is not. Train it with objective.name=masked_diffusion first."
        )
    return DiffusionGenerator(model, saved.bundle, settings, rows, seed, saved.stop_ids)
