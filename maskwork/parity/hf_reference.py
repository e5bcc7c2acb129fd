"""The model in transformers, fed with our batches."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from maskwork.batch import Batch
from maskwork.checkpoint.hf import adapter_for
from maskwork.config import ModelConfig
from maskwork.models.layers.heads import cross_entropy

_BLOCKS = ("XLNetLayer", "T5Block", "BertLayer", "TransformerBlock", "GPT2Block")


class HFReference:
    """It predicts as our heads do. For XLNet it keeps its own memory, as transformers makes it."""

    def __init__(self, folder: Path, config: ModelConfig, **settings: Any) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        loader = getattr(transformers, adapter_for(config).class_name(config))
        self.model, report = loader.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **settings
        )
        self.config = config
        self.missing = sorted(report["missing_keys"])
        self.unexpected = sorted(report["unexpected_keys"])
        self.memory: Any = None
        self.model.eval()

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The head's logits, and those of the next sentence."""
        output, order = self._run(batch)
        if self.config.head == "qa":
            return torch.stack((output.start_logits, output.end_logits), 1)[order].masked_fill(
                batch.inputs.document[:, None] < 0, -1e30
            ), None
        logits = (output.prediction_logits if "prediction_logits" in output else output.logits)[order]
        if self.config.head == "classify":
            return logits[:, None], None
        if self.config.family != "xlnet":
            logits = logits.gather(1, batch.targets[:, :, None].expand(-1, -1, logits.shape[2]))
        return logits, output.get("seq_relationship_logits")

    def loss(self, batch: Batch) -> Tensor:
        logits, pairs = self.predict(batch)
        loss = cross_entropy(logits, batch.labels).sum() / (batch.labels >= 0).sum()
        return (
            loss
            if pairs is None
            else loss + cross_entropy(pairs, batch.pair_label).sum() / (batch.pair_label >= 0).sum().clamp(min=1)
        )

    def layer_outputs(self, batch: Batch) -> list[Tensor]:
        """The first block's input, then each block's output, as [rows, length, width]."""
        blocks = [module for module in self.model.modules() if type(module).__name__ in _BLOCKS]
        found = list[Tensor]()

        def keep(module: Any, arguments: Any, keywords: Any, output: Any) -> None:
            if module is blocks[0]:
                found.append(arguments[0] if arguments else next(iter(keywords.values())))
            found.append(output[0] if isinstance(output, tuple) else output)

        hooks = [block.register_forward_hook(keep, with_kwargs=True) for block in blocks]
        _, order = self._run(batch)
        for hook in hooks:
            hook.remove()
        return [(x.transpose(0, 1) if self.config.family == "xlnet" else x)[order] for x in found]

    def _run(self, batch: Batch) -> tuple[Any, Tensor]:
        """The output, and where each of our rows is in it."""
        inputs, family = batch.inputs, self.config.family
        seen = (inputs.document[:, :, None] == inputs.document[:, None]) & (
            inputs.rank[:, None] <= inputs.rank[:, :, None]
        )
        arguments: dict[str, Any] = {"input_ids": inputs.ids}
        if batch.decoder:
            arguments |= {"attention_mask": inputs.document >= 0, "decoder_input_ids": batch.decoder.ids}
        elif family == "xlnet":
            hidden = (~seen).float()
            if self.config.head == "lm":
                arguments["target_mapping"] = (
                    F.one_hot(batch.targets, inputs.ids.shape[1]).float() * (batch.labels >= 0)[:, :, None]
                )
                hidden += torch.diag_embed(arguments["target_mapping"].sum(1))
            arguments |= {"perm_mask": hidden, "token_type_ids": inputs.segment.long()}
        else:
            # Only an additive mask is taken at its word.
            arguments |= {
                "attention_mask": (~seen[:, None]).float() * torch.finfo(torch.float32).min,
                "position_ids": inputs.position.long(),
            }
            arguments |= {"token_type_ids": inputs.segment.long()} if self.config.segments else {}
        # Its bi_data wants the forward rows first.
        order = batch.backward.int().argsort(stable=True)
        carried = {"mems": self.memory} if self.memory else {}
        output = self.model(**{name: tensor[order] for name, tensor in arguments.items()}, **carried)
        self.next_memory = output.get("mems")
        return output, order.argsort()
