"""Pretraining and scoring as a user of transformers would do them, with nothing of ours."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.quality.sizes import Scale

WARMUP, MASK_RATE = 0.05, 0.3
"""The Trainer has its own defaults but for these and its rate. 30% is what ModernBERT's authors mask."""
SCORED_MASK_RATE = 0.15
_SCORED_TOKENS = 4096
"""In one forward pass."""


class _Clock(transformers.TrainerCallback):
    """The seconds of training by the end of each step."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started, self.seconds = self.now(), []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(self.now() - self.started)


def pretrain(shape: Path, books: Path, out: Path, scale: Scale, rate: float, seed: int, save_every: int) -> list[float]:
    """Train a model like the export `shape` from random weights. Tokenizing comes first, and is not timed."""
    config, tokenizer, auto = _open(shape)
    transformers.set_seed(seed)
    masked, clock, on_gpu = auto is transformers.AutoModelForMaskedLM, _Clock(scale.now), scale.device == "cuda"
    settings = transformers.TrainingArguments(
        out,
        max_steps=scale.steps,
        per_device_train_batch_size=scale.rows,
        learning_rate=rate,
        seed=seed,
        warmup_steps=round(WARMUP * scale.steps),
        save_steps=save_every,
        save_only_model=True,
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
        use_cpu=not on_gpu,
        bf16=on_gpu,
        torch_compile=on_gpu,
        dataloader_drop_last=True,
        dataloader_num_workers=4 * on_gpu,
    )
    trainer = transformers.Trainer(
        auto.from_config(config),
        settings,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=masked, mlm_probability=MASK_RATE),
        _rows(books, tokenizer, scale.length, masked),
        processing_class=tokenizer,
        callbacks=[clock],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return clock.seconds


@torch.no_grad()
def held_out_loss(folder: Path, books: Path, scale: Scale) -> float:
    """The loss of a model's targets, as the Trainer's collator makes them. Every model gets the same masks."""
    _, tokenizer, auto = _open(folder)
    model, masked = auto.from_pretrained(folder).to(scale.device), auto is transformers.AutoModelForMaskedLM
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=masked, mlm_probability=SCORED_MASK_RATE)
    torch.manual_seed(0)
    rows, total, count = _rows(books, tokenizer, scale.length, masked), 0.0, 0
    for batch in torch.utils.data.DataLoader(rows, max(1, _SCORED_TOKENS // scale.length), collate_fn=collate):
        # A causal model has no prediction of a row's first token.
        targets = int((batch["labels"][:, 0 if masked else 1 :] >= 0).sum())
        total += targets * float(model(**{name: each.to(scale.device) for name, each in batch.items()}).loss)
        count += targets
    return total / count


def _open(folder: Path) -> tuple[Any, Any, Any]:
    """A folder's configuration and tokenizer, and the class that opens its model."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder)
    masked = config.architectures[0].endswith("ForMaskedLM")
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    return config, transformers.AutoTokenizer.from_pretrained(folder), auto


def _rows(books: Path, tokenizer: Any, length: int, masked: bool) -> list[torch.Tensor]:
    """The books, joined and cut into full rows; an encoder's between CLS and SEP. Tensors are the quickest input."""
    texts = [json.loads(line)["text"] for line in books.read_text().splitlines()]
    ids = torch.cat([torch.tensor(each) for each in tokenizer(texts, add_special_tokens=False).input_ids])
    rows = ids.unfold(0, length - 2 * masked, length - 2 * masked)
    if masked:
        cls, sep = (torch.full((len(rows), 1), mark) for mark in (tokenizer.cls_token_id, tokenizer.sep_token_id))
        rows = torch.cat((cls, rows, sep), 1)
    return list(rows)
