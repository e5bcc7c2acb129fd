"""From texts to the texts that a model writes after them."""

import logging
import sys
from collections.abc import Sequence

import torch

from maskwork.batch import Integers
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import DecodingConfig, GenerationConfig, validate
from maskwork.data_pipeline.chat_template import ChatTemplate, Message
from maskwork.data_pipeline.tokenizer.published import GENERATION_DEFAULTS, TOKEN_IDS
from maskwork.errors import UserError
from maskwork.inference.block_diffusion import BlockGenerator
from maskwork.inference.decoding import decoder_for
from maskwork.inference.diffusion import DiffusionGenerator
from maskwork.inference.runner import Runner
from maskwork.inference.search import search
from maskwork.inference.writer import TextWriter
from maskwork.models.registry import families_where
from maskwork.objectives.copies.block_diffusion import BlockDiffusionSettings
from maskwork.objectives.registry import parts_of
from maskwork.rows import row_format

logger = logging.getLogger(__name__)

# Our names for those of transformers' generation settings that we have.
_DECODING = {
    "num_beams": "beams",
    "no_repeat_ngram_size": "no_repeat_ngram",
    **{key: key for key in ("max_new_tokens", "length_penalty", "early_stopping", "temperature", "top_k", "top_p")},
}
_NOT_SETTINGS = {*TOKEN_IDS, "transformers_version", "use_cache", "output_attentions", "output_hidden_states"}

_MOST_HYPOTHESES = 256
_CACHE_ON_A_CPU = 192 << 20
"""Bytes."""


def warn_of_unused_options(settings: DecodingConfig) -> None:
    """Name the options that do nothing without another."""
    for needed, is_on, keys in (
        ("two or more beams", settings.beams > 1, {"length_penalty", "length_style", "early_stopping"}),
        ("no_repeat_ngram", settings.no_repeat_ngram > 0, {"repeatable"}),
    ):
        if not is_on and (unused := settings.model_dump(include=keys, exclude_defaults=True)):
            logger.warning("These options have no effect without %s: %s.", needed, ", ".join(unused))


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


class Generator(TextWriter[DecodingConfig]):
    """Writes from left to right, by the search that the settings describe. Its `stops` default to the tokenizer's."""

    def _check(self) -> None:
        model, rows = self.model, self._rows
        if model.head == "lm" and not rows.writes and "cloze" in rows.kinds:
            raise UserError(
                f"Generating needs a language model that predicts the next token; this {model.family} fills "
                "in masks from both sides. If it was trained by masked diffusion, give --diffusion-steps."
            )
        if model.head != "lm" or not rows.writes:
            raise UserError(
                f"Generating needs a language model of {', '.join(families_where(lambda spec: spec.rows.writes))}; "
                f"this is {model.family} with the head '{model.head}'."
            )

    def generate(self, runner: Runner, prompts: Sequence[Integers]) -> list[str]:
        return [text for text, _ in self.outputs(runner, prompts)]

    def outputs(self, runner: Runner, prompts: Sequence[Integers]) -> list[tuple[str, bool]]:
        """Each prompt's text, and whether the model ended it within `max_new_tokens`."""
        rows, most = self._rows, self.max_prompt_len
        self._warn_of_cuts(prompts)
        kept = (ids[-most:] if rows.continues_prompt else rows.truncate([ids], most)[0] for ids in prompts)
        return self._search(runner, list(map(rows.prompt, kept)))

    def replies(self, runner: Runner, template: ChatTemplate, chats: Sequence[Sequence[Message]]) -> list[str]:
        """The next turn of each conversation. The template writes all of a prompt, and a cut would break it."""
        prompts = list(map(template.prompt, chats))
        most = (self.model.max_positions or sys.maxsize) - self.settings.max_new_tokens
        for index, prompt in enumerate(prompts):
            if len(prompt) > most:
                raise UserError(
                    f"texts[{index}] has {len(prompt):,} tokens in the chat template, but the model's positions leave "
                    f"{most:,} beside max_new_tokens={self.settings.max_new_tokens}. Shorten one of the two."
                )
        return [text for text, _ in self._search(runner, prompts, frozenset(template.stop_ids))]

    def _search(
        self, runner: Runner, prompts: Sequence[Integers], turn_ends: frozenset[int] = frozenset()
    ) -> list[tuple[str, bool]]:
        rows, settings = self._rows, self.settings
        spellings = [spelling for text in settings.repeatable for spelling in (text, f" {text}")]
        repeatable = {token for ids in rows.encode(spellings) for token in ids[-1:].tolist()}
        stops = self._stops() | turn_ends
        hidden = stops & rows.vocabulary.special | turn_ends

        def write(runner: Runner, numbers: list[int]) -> dict[int, tuple[str, bool]]:
            own = [prompts[number] for number in numbers]
            decoder = decoder_for(runner, rows, own, settings.max_new_tokens, self.cached)
            outputs = search(decoder, [(self.seed, number) for number in numbers], settings, stops, repeatable)
            return {
                number: (self.tokenizer.decode(ids[:-1] if ids[-1] in hidden else ids), ids[-1] in stops)
                for number, ids in zip(numbers, outputs, strict=True)
            }

        # Each rank must make the same batches, whatever memory its own device has free.
        room = runner.collective.all_reduce(_cache_tokens(runner), min)
        written = runner.share(self._batches(runner, list(map(len, prompts)), room), write)
        return [written[number] for number in range(len(prompts))]

    def _stops(self) -> frozenset[int]:
        role = self._rows.stop_role
        if self.stops and role == "eos":
            return frozenset(self.stops)
        return frozenset([self._rows.need(role, "Generating with")] if role else [])

    def _batches(self, runner: Runner, lengths: Sequence[int], room: int) -> list[list[int]]:
        """Prompts of like length, as many together as `runner.rows` says or as have `room` in a cache."""
        order, batches = sorted(range(len(lengths)), key=lambda number: -lengths[number]), list[list[int]]()
        for_a_replica = -(-len(order) // runner.mesh.gradients.size) if runner.whole else len(order)
        start = 0
        while start < len(order):
            hypotheses = min(_MOST_HYPOTHESES, room // (lengths[order[start]] + self.settings.max_new_tokens))
            left = len(order) - start
            size = min(for_a_replica, runner.rows or max(1, hypotheses // self.settings.beams))
            size = size if runner.rows else -(-left // -(-left // size))  # No last batch of a few prompts.
            batches.append(order[start : start + size])
            start += size
        return batches


def _cache_tokens(runner: Runner) -> int:
    """For how many tokens decoding may keep keys and values: on a GPU, in a quarter of its free memory."""
    model, device = runner.model.config, runner.device
    free = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _CACHE_ON_A_CPU
    return free // (2 * model.layers * model.kv_head_count * model.head_dim * runner.engine.dtype.itemsize)


def generator_for(
    saved: SavedModel, settings: GenerationConfig, seed: int, cached: bool
) -> Generator | DiffusionGenerator:
    """Diffusion if the settings ask for it or it is the model's only way to write, and otherwise a search."""
    model, parts = saved.config, saved.training.objective_parts
    learned = "masked_diffusion" in parts or "block_diffusion" in parts
    if not settings.asks_for_diffusion and (model.is_causal or not learned):
        return Generator(model, saved.tokenizer, settings, seed, saved.stop_ids, cached)
    if model.head != "lm" or "cloze" not in row_format(model).kinds or (model.is_causal and not learned):
        raise UserError(
            f"The diffusion options need a language model that fills in masks from both sides, which {saved.name} "
            "is not. Train it with objective.name=masked_diffusion first."
        )
    if "block_diffusion" in parts:
        settings = settings.changed(diffusion_block=settings.diffusion_block or _trained_block(saved))
        return BlockGenerator(model, saved.tokenizer, settings, seed, saved.stop_ids, cached)
    return DiffusionGenerator(model, saved.tokenizer, settings, seed, saved.stop_ids)


def _trained_block(saved: SavedModel) -> int:
    """The smallest block of the objective that the model was last trained with."""
    parts = parts_of(filter(None, [saved.training.objective]))
    settings = [part.model_extra or {} for part in parts if part.name == "block_diffusion"]
    if not settings:
        raise UserError(f"The sources of {saved.name} had objectives of their own. Give --diffusion-block.")
    return min(validate(BlockDiffusionSettings, each).block for each in settings)
