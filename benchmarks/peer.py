"""The same models in transformers, with fused AdamW and a ready-made batch."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from maskwork.checkpoint.hf import adapter_for
from maskwork.config import Config
from maskwork.objectives.estimates import expected_targets


def peer_step(config: Config, device: str = "cpu", compiled: bool = False) -> Callable[[], None]:
    adapter = adapter_for(config.model)
    rows, length = config.batch.global_size, config.data.seq_len
    targets = expected_targets(config)
    settings = adapter.to_hf_config(config.model) | {
        "decoder_start_token_id": 0,
        "use_cache": False,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if config.model.family == "xlnet":
        settings |= {"reuse_len": length // 2, "use_mems_train": True}
        del settings["use_cache"]
    transformers.logging.set_verbosity_error()
    model = getattr(transformers, adapter.class_name(config.model))(
        transformers.AutoConfig.for_model(adapter.model_type, **settings)
    )
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    run = torch.compile(model) if compiled else model
    ids = torch.randint(200, config.model.vocab_size, (rows, length))
    picked = torch.rand(rows, length).argsort()[:, :targets].sort().values
    batch: dict[str, Any] = {"input_ids": ids, "labels": ids}
    if config.model.family == "t5":
        batch["labels"] = ids[:, :targets].clone()
    elif config.model.family == "bert":
        batch["labels"] = torch.full_like(ids, -100).scatter(1, picked, ids.gather(1, picked))
    elif config.model.family == "xlnet":
        rank = torch.zeros(rows, length).scatter(1, picked, torch.rand(rows, targets) + 1)
        batch |= {
            "labels": ids.gather(1, picked),
            "target_mapping": torch.nn.functional.one_hot(picked, length).float(),
            "perm_mask": ((rank[:, None] >= rank[:, :, None]) & (rank[:, None] > 0)).float(),
            "token_type_ids": (torch.arange(length) > 3 * length // 4).long().repeat(rows, 1),
        }
    batch = {name: tensor.to(device) for name, tensor in batch.items()}

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=config.train.precision == "bf16"):
            output = run(**batch)
        if config.model.family == "xlnet":
            batch["mems"] = output.mems
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        output.loss.item()

    return step
