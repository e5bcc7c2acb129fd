"""Masked language modelling as a user of transformers would run it, with nothing of ours."""

import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.quality.plan import LENGTH, ROWS, TRAINER_RATE, TRAINER_WARMUP


class _Clock(transformers.TrainerCallback):
    """The seconds of training by the end of each step."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started, self.seconds = time.perf_counter(), []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.started)


def pretrain(shape: Path, books: Path, out: Path, mask_rate: float, steps: int, save_every: int) -> list[float]:
    """Train a model like the export `shape` from random weights. Tokenizing comes first, and is not timed."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    tokenizer, clock = transformers.AutoTokenizer.from_pretrained(shape), _Clock()
    settings = transformers.TrainingArguments(
        out,
        max_steps=steps,
        per_device_train_batch_size=ROWS,
        learning_rate=TRAINER_RATE,
        warmup_steps=round(TRAINER_WARMUP * steps),
        save_steps=save_every,
        save_only_model=True,
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.from_pretrained(shape)),
        settings,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=mask_rate),
        _rows(books, tokenizer),
        processing_class=tokenizer,
        callbacks=[clock],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return clock.seconds


def _rows(books: Path, tokenizer: Any) -> list[torch.Tensor]:
    """The books, joined and cut into full rows between CLS and SEP. Tensors are the collator's quickest input."""
    texts = (json.loads(line)["text"] for line in books.read_text().splitlines())
    ids = torch.cat([torch.tensor(tokenizer(text, add_special_tokens=False).input_ids) for text in texts])
    rows = ids[: len(ids) - len(ids) % (LENGTH - 2)].view(-1, LENGTH - 2)
    cls, sep = (torch.full((len(rows), 1), mark) for mark in (tokenizer.cls_token_id, tokenizer.sep_token_id))
    return list(torch.cat((cls, rows, sep), 1))
