"""The Python interface: training, tasks, and using a saved model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from maskwork.checkpoint.exporting import export_model, row_tokenizer
from maskwork.config import GenerationConfig, TaskConfig, train_settings, validate
from maskwork.config.loading import Override
from maskwork.config.values import expand_path, folder_or_url, local_path
from maskwork.data_pipeline.chat_template import ChatTemplate, Message
from maskwork.data_pipeline.readers import Record
from maskwork.distributed.context import init_distributed
from maskwork.distributed.launcher_env import discover_ranks
from maskwork.distributed.stopping import StopRequests
from maskwork.errors import UserError
from maskwork.inference.embedding import in_order, own_pool, sentences_of
from maskwork.inference.generation import Generator, generator_for, warn_of_own_settings, warn_of_unused_options
from maskwork.inference.loading import device_and_dtype, load_runner, rows_of
from maskwork.inference.logits import logits_of
from maskwork.inference.runner import Runner
from maskwork.io.log import showing_log
from maskwork.monitoring.sinks.callback import OnStep
from maskwork.rows import row_format
from maskwork.runs.models import averaged, network_of, open_model
from maskwork.tasks.commands.jobs import Job, Result, evaluate_job, finetune_job, predict_job, result_path
from maskwork.tasks.sequence_tasks import GLUE_PROMPTS
from maskwork.training.run import Summary, pretrain, torch_defaults
from maskwork.training.written import read_command


@showing_log()
def train(
    config: str | Path | Mapping[str, Any], *overrides: Override, amend: bool = False, on_step: OnStep | None = None
) -> Summary:
    """Pretrain, or resume, as `maskwork train` does. Under a launcher, call it on every rank.

    An override is "KEY=VALUE" or a dictionary. On rank 0, `on_step` gets each step's line of metrics.jsonl.
    """
    _check_overrides(overrides, "train(config")
    if not (on_step is None or callable(on_step)):
        raise UserError(f"`on_step` must be a function, not {on_step!r:.80}.")
    command = read_command(config, overrides)
    return _run(Job(lambda world, stops: pretrain(command, world, stops, amend, on_step), command.values))


@showing_log()
def finetune(
    task: str,
    model: str | Path,
    *overrides: Override,
    train: str | Path,
    valid: str | Path,
    out: str | Path,
    train_target: str | Path | None = None,
    valid_target: str | Path | None = None,
    predictions: str | Path | None = None,
) -> dict[str, Any]:
    """As `maskwork finetune`; it returns what that prints with --json. Under a launcher, call it on every rank."""
    _check_overrides(overrides, "finetune(task, model")
    with _as_user_error():
        files = (expand_path(train), _input(train_target)), (expand_path(valid), _input(valid_target))
        name, run, written = expand_path(model), local_path(out), _result(predictions)
    summary = _run(finetune_job(task, name, overrides, *files, run, written))
    return _as_printed(asdict(summary))


@showing_log()
def evaluate(
    task: str,
    model: str | Path,
    *overrides: Override,
    data: str | Path,
    target: str | Path | None = None,
    limit: int | None = None,
    predictions: str | Path | None = None,
    draws: int | None = None,
) -> dict[str, Any]:
    """As `maskwork evaluate`; it returns what that prints with --json."""
    _check_overrides(overrides, "evaluate(task, model")
    _check_counts(limit=limit, draws=draws)
    with _as_user_error():
        name, files, written = expand_path(model), (expand_path(data), _input(target)), _result(predictions)
    return _as_printed(_run(evaluate_job(task, name, overrides, *files, limit, written, draws)))


@showing_log()
def predict(
    task: str,
    model: str | Path,
    *overrides: Override,
    data: str | Path,
    out: str | Path | None = None,
    limit: int | None = None,
) -> dict[str, Any]:
    """As `maskwork predict`; it returns what that prints with --json."""
    _check_overrides(overrides, "predict(task, model")
    _check_counts(limit=limit)
    with _as_user_error():
        name, file, written = expand_path(model), expand_path(data), _result(out)
    return _as_printed(_run(predict_job(task, name, overrides, file, limit, written)))


@torch_defaults()
def _run(job: Job[Result]) -> Result:
    discover_ranks()
    with init_distributed(train_settings(job.values)) as world:
        return job.work(world, StopRequests())


def _check_overrides(overrides: Sequence[object], call: str) -> None:
    if not all(isinstance(override, str | Mapping) for override in overrides):
        raise UserError(f'Give each override as a dictionary or a string of its own: {call}, "seed=1", *others).')


@contextmanager
def _as_user_error(opening: str = "") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"{opening}{error}") from None


def _input(location: str | Path | None) -> str | None:
    return None if location is None else expand_path(location)


def _result(location: str | Path | None) -> Path | None:
    return None if location is None else result_path(location)


def _as_printed(result: Mapping[str, Any]) -> dict[str, Any]:
    """Paths are text, and a number that is not finite is None."""
    printed: dict[str, Any] = json.loads(json.dumps(result, default=str), parse_constant=lambda name: None)
    return printed


class Pretrained:
    """A run, an exported folder or a Hugging Face model. Get one from `load`."""

    def __init__(
        self,
        name: str | Path,
        *,
        family: str | None = None,
        device: str | torch.device = "auto",
        precision: str = "fp32",
    ) -> None:
        self._device, self._dtype = device_and_dtype(device, precision)
        self._saved = open_model(expand_path(name), family=family)

    @property
    def family(self) -> str:
        return self._saved.config.family

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's classes, in the order of its logits."""
        return self._saved.config.labels

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Its `encode` gives the tokens that `logits` and `embed` answer for, special tokens included."""
        if row_format(self._saved.config).predicts_words:
            raise UserError(f"{self._saved.name} reads whole words, and so has no tokenizer.")
        return row_tokenizer(self._saved)

    @showing_log()
    def logits(self, texts: Sequence[str | tuple[str, str]], *, rows: int | None = None) -> Tensor | list[Tensor]:
        """A classifier's [texts, classes]. From other heads, a tensor for each text, with a row for each token."""
        _check_counts(rows=rows)
        inputs = [text if _is_pair(text) else [_checked(text, index)] for index, text in enumerate(_listed(texts))]
        inputs = [[self._prefixed(first), *others] for first, *others in inputs]
        runner = replace(self._runner, rows=rows, activity="Computing logits")
        outputs = logits_of(runner, rows_of(self._saved), inputs, self._saved.name)
        return torch.stack(outputs) if outputs and self._saved.config.head == "classify" else outputs

    @showing_log()
    def embed(
        self, texts: Sequence[str], pool: str | None = "auto", *, prompt: str | None = None, rows: int | None = None
    ) -> Tensor | list[Tensor]:
        """[texts, width], pooled by `mean`, `first` or `last`. With None, each text's [layers + 1, tokens, width].

        `model` gives an embedder's own vectors, as sentence-transformers does, and `prompt` is its "query" or its
        "document". `auto` is `model` for an embedder, and otherwise `mean`.
        """
        _check_counts(rows=rows)
        if pool == "auto":
            pool = own_pool(self._saved) or "mean"
        lines = [Record(_checked(text, index), "texts", index, "index") for index, text in enumerate(_listed(texts))]
        if not lines:
            raise UserError("`texts` is empty.")
        vectors = in_order(sentences_of(self._saved, lines, pool, prompt).vectors(replace(self._backbone, rows=rows)))
        return torch.stack(vectors) if pool else vectors

    @showing_log()
    def generate(
        self,
        texts: Sequence[str | Sequence[Message]],
        *,
        chat: bool = False,
        system: str | None = None,
        seed: int = 0,
        rows: int | None = None,
        cache: bool = True,
        **decoding: Any,
    ) -> list[str]:
        """What the model writes after each text. `decoding` takes the options of the command, such as `beams`.

        With `chat`, each text is a user's message, and the model replies in its chat template. A `system` message
        implies that, and so does a list of messages in the place of a text.
        """
        _check_counts(rows=rows)
        saved = self._saved
        task = saved.training.task
        longest = decoding.pop("max_new_tokens", None)
        if longest is None and task and not self.labels:
            longest = task.max_target
        settings = validate(GenerationConfig, decoding | ({} if longest is None else {"max_new_tokens": longest}))
        generator = generator_for(saved, settings, seed, cache)
        warn_of_unused_options(settings)
        warn_of_own_settings(saved, settings)
        inputs = _listed(texts)
        if inputs and isinstance(inputs[0], Mapping):  # One conversation stands for a list of one.
            inputs = [inputs]
        runner = replace(self._runner, rows=rows, activity="Generating")
        if chat or system is not None or any(isinstance(each, list) for each in inputs):
            if not (template := ChatTemplate.of(saved.tokenizer)):
                raise UserError(f"The tokenizer of {saved.name} has no chat template. Give it plain text to continue.")
            if not (isinstance(generator, Generator) and saved.config.is_causal):
                raise UserError(f"Only a causal model replies in a chat template, and {saved.name} is not one.")
            return generator.replies(runner, template, [_chat(each, n, system) for n, each in enumerate(inputs)])
        prompts = [self._prefixed(_checked(text, index)) for index, text in enumerate(inputs)]
        if task and saved.config.is_causal:  # In `seq2seq` it learned to answer after a line break.
            prompts = [text.removesuffix("\n") + "\n" for text in prompts]
        return generator.generate(runner, rows_of(saved).encode(prompts))

    def export(self, out: str | Path, *, dtype: str = "fp32", average: int = 1, network: str = "model") -> None:
        """Write a folder that stock transformers opens. A string may be the URL of an object store.

        With `average`, the weights are the mean of so many of the run's last checkpoints. A run of `replaced_tokens`
        also has the `network` "generator".
        """
        with _as_user_error("Cannot export: "):
            folder = folder_or_url(out)
        export_model(network_of(averaged(self._saved, average), network), folder, dtype)

    @cached_property
    def _runner(self) -> Runner:
        return load_runner(self._saved, self._device, self._dtype)

    @cached_property
    def _backbone(self) -> Runner:
        return load_runner(self._saved, self._device, self._dtype, head="none", activity="Embedding")

    def _prefixed(self, text: str) -> str:
        """A fine-tuned model's `task.prefix`, and its prompt for one text, go before each input that lacks them."""
        task = self._saved.training.task or TaskConfig()
        prefix, prompt = task.prefix or "", GLUE_PROMPTS.get(task.prompt or "")
        if prompt and prompt.template.count("{}") == 1:
            prefix += prompt.template.format("")
        return prefix + text.removeprefix(prefix)


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise UserError(f"`{name}` must be at least 1, not {count}.")


def _listed(texts: Any) -> list[Any]:
    """One string stands for a list of one."""
    return [texts] if isinstance(texts, str) else list(texts)


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _checked(text: object, index: int) -> str:
    if not isinstance(text, str):
        raise UserError(f"`texts[{index}]` is {text!r:.80}, not a string.")
    return text


def _chat(given: object, index: int, system: str | None) -> list[Message]:
    """A conversation that waits for a reply. A system message of its own takes the place of `system`."""
    messages = given if isinstance(given, list) else [{"role": "user", "content": _checked(given, index)}]
    if not (messages and all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages)):
        raise UserError(f"`texts[{index}]` is {given!r:.80}, not a list of messages with a 'role' and a 'content'.")
    if messages[-1]["role"] == "assistant":
        raise UserError(f"`texts[{index}]` ends in the assistant's message, so there is nothing to reply to.")
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def load(
    name: str | Path, *, family: str | None = None, device: str | torch.device = "auto", precision: str = "fp32"
) -> Pretrained:
    """Open a run folder, an exported folder or a Hugging Face name.

    A run of a user's own family opens only if `family` names it again as `module:name`, because that runs its code.
    `device` is auto, cpu, cuda or cuda:N, and `precision` is fp32, bf16, fp16 or auto. Results are fp32, on the host.
    """
    return Pretrained(name, family=family, device=device, precision=precision)
