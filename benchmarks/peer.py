"""The same models in transformers, with fused AdamW and a ready-made batch."""

from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor

from maskwork.checkpoint.hf import adapter_for
from maskwork.config import Config
from maskwork.objectives.estimates import expected_targets
from maskwork.training.facts import resolve_new_run, with_expected_vocabulary
from maskwork.training.written import read_command


def config_of(source: str | Path, *overrides: str) -> Config:
    """Of a preset or a settings file, whose data is not read."""
    recipe, _ = resolve_new_run(read_command(source, ["data.train=unused", "out=unused", *overrides]))
    return with_expected_vocabulary(recipe).settings


def peer_step(
    config: Config, device: str = "cpu", compiled: bool = False, micro_size: int | None = None
) -> Callable[[], float]:
    """A function that takes one optimizer step over the global batch, by default in one pass, and returns the loss."""
    model = _build_model(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if compiled:
        _compile(model)
    rows = micro_size or config.batch.global_size
    micro_batches = config.batch.global_size // rows
    batch = {name: tensor.to(device) for name, tensor in _made_up_batch(config, rows).items()}

    def step() -> float:
        for _ in range(micro_batches):
            with torch.autocast(device, torch.bfloat16, enabled=config.train.precision == "bf16"):
                output = model(**batch)
            if config.model.family == "xlnet":
                batch["mems"] = output.mems
            (output.loss / micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return output.loss.item()  # This waits for the device, so a caller can time the call.

    return step


def _compile(model: torch.nn.Module) -> None:
    """Each block by itself, so that one compilation serves all that are alike; and the loss, where it is a function."""
    torch._dynamo.config.recompile_limit = 64  # Beyond the limit, a block would run eagerly.
    for module in model.modules():
        if type(module).__name__.endswith(("Block", "Layer")):
            module.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


def _build_model(config: Config) -> torch.nn.Module:
    adapter = adapter_for(config.model)
    # A class's own special ids may lie beyond a smaller vocabulary.
    settings = adapter.to_hf_config(config.model)
    settings |= {f"{role}_token_id": 0 for role in ("decoder_start", "bos", "eos", "pad")}
    if config.model.family == "xlnet":
        settings |= {"reuse_len": config.data.seq_len // 2, "use_mems_train": True}
    else:
        settings["use_cache"] = False
    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, adapter.class_name(config.model))
    return model_class(transformers.AutoConfig.for_model(adapter.model_type, **settings))


def _made_up_batch(config: Config, rows: int) -> dict[str, Tensor]:
    """Random tokens, with as many targets as our objective makes."""
    length, targets = config.data.seq_len, expected_targets(config)
    ids = torch.randint(200, config.model.vocab_size, (rows, length))
    picked = torch.rand(rows, length).argsort()[:, :targets].sort().values
    batch = {"input_ids": ids, "labels": ids}
    if config.model.family == "t5":
        batch["labels"] = ids[:, :targets].clone()
    elif config.objective.name == "masked_lm":
        batch["labels"] = torch.full_like(ids, -100).scatter(1, picked, ids.gather(1, picked))
        if config.model.has_pair_head:
            batch["next_sentence_label"] = torch.randint(2, (rows,))
    elif config.model.family == "xlnet":
        rank = torch.zeros(rows, length).scatter(1, picked, torch.rand(rows, targets) + 1)
        batch |= {
            "labels": ids.gather(1, picked),
            "target_mapping": torch.nn.functional.one_hot(picked, length).float(),
            "perm_mask": ((rank[:, None] >= rank[:, :, None]) & (rank[:, None] > 0)).float(),
            "token_type_ids": (torch.arange(length) > 3 * length // 4).long().repeat(rows, 1),
        }
    return batch
