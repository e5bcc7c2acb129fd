"""The Python interface: training, and using a saved model."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from maskwork.checkpoint.exporting import export_model
from maskwork.checkpoint.saved_model import open_model
from maskwork.config import GenerationConfig, train_settings, validate
from maskwork.config.loading import Override, read_run_settings
from maskwork.config.values import expand_path, local_path
from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.distributed.context import init_distributed
from maskwork.distributed.devices import choose_device
from maskwork.distributed.launcher_env import discover_ranks
from maskwork.distributed.stopping import StopRequests
from maskwork.errors import UserError
from maskwork.inference.generation import generator_for, warn_of_idle_options, warn_of_own_settings
from maskwork.inference.predictor import Predictor, load_predictor
from maskwork.monitoring.sinks.callback import OnStep
from maskwork.training.run import Summary, pretrain

logger = logging.getLogger(__name__)


def train(
    config: str | Path | Mapping[str, Any], *overrides: Override, amend: bool = False, on_step: OnStep | None = None
) -> Summary:
    """Pretrain, or resume, as `maskwork train` does. Under a launcher, call it on every rank.

    An override is "KEY=VALUE" or a dictionary. On rank 0, `on_step` gets each step's line of metrics.jsonl.
    """
    if not all(isinstance(override, str | Mapping) for override in overrides):
        raise UserError('Give each override as a dictionary or a string of its own: train(config, "seed=1", *others).')
    if not (on_step is None or callable(on_step)):
        raise UserError(f"`on_step` must be a function, not {on_step!r:.80}.")
    values = read_run_settings(config, overrides)
    discover_ranks()
    # Left behind, these would tell the caller's other libraries that a launcher had started them.
    ours = {"LOCAL_RANK", "GLOO_SOCKET_IFNAME"} - os.environ.keys()
    try:
        with init_distributed(train_settings(values)) as world:
            return pretrain(values, world, StopRequests(), amend, on_step)
    finally:
        for name in ours:
            os.environ.pop(name, None)


class Pretrained:
    """A run, an exported folder or a Hugging Face model. Get one from `load`."""

    def __init__(self, name: str | Path, *, family: str | None = None) -> None:
        self._saved = open_model(expand_path(str(name)), family=family)

    @property
    def family(self) -> str:
        return self._saved.config.family

    @cached_property
    def _predictor(self) -> Predictor:
        return load_predictor(self._saved, choose_device())

    def generate(
        self, texts: Sequence[str], *, seed: int = 0, rows: int = 32, cache: bool = True, **decoding: Any
    ) -> list[str]:
        """What the model writes after each text. `decoding` takes the options of the command, such as `beams`."""
        if rows < 1:
            raise UserError(f"`rows` must be at least 1, not {rows}.")
        saved = self._saved
        settings = validate(GenerationConfig, decoding)
        generator = generator_for(saved, settings, rows, seed, cache)
        warn_of_idle_options(settings)
        warn_of_own_settings(saved, settings)
        task = saved.run_config.task if saved.run_config else None
        prefix = task.prefix if task and task.prefix else ""
        texts = [texts] if isinstance(texts, str) else list(texts)
        if others := [(index, text) for index, text in enumerate(texts) if not isinstance(text, str)]:
            raise UserError("`texts[{}]` is {!r:.80}, not a string.".format(*others[0]))
        prompts = encode(saved.bundle.tokenizer, [prefix + text.removeprefix(prefix) for text in texts])
        if cut := sum(len(ids) > generator.max_prompt_len for ids in prompts):
            logger.warning("%d of %d inputs are truncated to %s tokens.", cut, len(prompts), generator.max_prompt_len)
        return generator.generate(self._predictor, prompts)

    def export(self, out: str | Path) -> None:
        """Write a folder that stock transformers opens."""
        try:
            folder = local_path(out)
        except ValueError as error:
            raise UserError(f"Cannot export: {error}") from None
        export_model(self._saved, folder)


def load(name: str | Path, *, family: str | None = None) -> Pretrained:
    """Open a run folder, an exported folder or a Hugging Face name.

    A run of a user's own family opens only if `family` names it again as `module:name`, because that runs its code.
    """
    return Pretrained(name, family=family)
