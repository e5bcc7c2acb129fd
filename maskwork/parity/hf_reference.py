"""The model in transformers, fed with our batches."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from maskwork.batch import Batch
from maskwork.checkpoint.hf import adapter_for
from maskwork.config import ModelConfig
from maskwork.models import get_model_spec
from maskwork.models.layers.heads import cross_entropy


class HFReference:
    """A model of transformers that takes our batches and predicts as our heads do.

    For XLNet, `next_memory` is the `mems` of the last pass. Set `memory` to it to carry them into the next.
    """

    def __init__(self, folder: Path, config: ModelConfig, **hf_options: Any) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.config, self.adapter = config, adapter_for(config)
        if config.expert_count:  # By default it takes `grouped_mm`, which refuses sizes that 4 does not divide.
            hf_options["experts_implementation"] = "eager"
        self.model, report = getattr(transformers, self.adapter.class_name(config)).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **hf_options
        )
        self.missing = sorted(report["missing_keys"])
        self.memory: Any = None
        self.model.eval()
        # transformers never trains the padding token's row. We do where it is text too, as EuroBERT's end token is.
        self.model.get_input_embeddings().padding_idx = None
        self.blocks = [module for module in self.model.modules() if type(module).__name__ == self.adapter.hf_block]
        if self.adapter.rotary:
            for block in self.blocks:
                block.register_forward_pre_hook(self._part_documents, with_kwargs=True)

    def _part_documents(self, block: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Hide other documents in the mask that transformers has made for a block. It has None for "see all"."""
        own = torch.zeros(()) if keywords["attention_mask"] is None else keywords["attention_mask"]
        mask = own.where(self._same_document[:, None], torch.finfo(torch.float32).min)
        return arguments, keywords | {"attention_mask": mask}

    def untie_output(self) -> None:
        """Give the output layer a matrix of its own. transformers ties a T5's to the embedding if the two are equal."""
        output = self.model.get_output_embeddings()
        if output.weight is self.model.get_input_embeddings().weight:
            output.weight = torch.nn.Parameter(output.weight.detach().clone())

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The head's logits, or without one the last hidden states; and the logits of the next sentence."""
        output, order = self._forward(batch)
        if self.config.head == "none":
            return output.last_hidden_state[order], None
        if self.config.head == "qa":
            logits = torch.stack((output.start_logits, output.end_logits), 1)[order]
            return logits.masked_fill(batch.inputs.document[:, None] < 0, -1e30), None
        logits = (output.prediction_logits if "prediction_logits" in output else output.logits)[order]
        if self.config.head == "classify":
            return logits[:, None], None
        # A query stream has vectors only at the targets. Other models give logits at every token.
        if not get_model_spec(self.config.family).rows.has_query_stream:
            logits = logits.take_along_dim(batch.targets[:, :, None], 1)
        return logits, output.get("seq_relationship_logits")

    def loss(self, batch: Batch) -> Tensor:
        logits, pair_logits = self.predict(batch)
        if self.config.regresses:
            return torch.nn.functional.mse_loss(logits.flatten(), batch.score)
        loss = cross_entropy(logits, batch.labels).sum() / (batch.labels >= 0).sum()
        if pair_logits is None:
            return loss
        return loss + cross_entropy(pair_logits, batch.pair_label).sum() / (batch.pair_label >= 0).sum().clamp(min=1)

    def layer_outputs(self, batch: Batch) -> list[Tensor]:
        """The first block's input, then each block's output, as [rows, length, width]."""
        found = list[Tensor]()

        def keep(module: Any, arguments: Any, keywords: Any, output: Any) -> None:
            if module is self.blocks[0]:
                found.append(arguments[0] if arguments else next(iter(keywords.values())))
            found.append(output[0] if isinstance(output, tuple) else output)

        hooks = [block.register_forward_hook(keep, with_kwargs=True) for block in self.blocks]
        _, order = self._forward(batch)
        for hook in hooks:
            hook.remove()
        return [(x.transpose(0, 1) if self.adapter.length_first else x)[order] for x in found]

    def _forward(self, batch: Batch) -> tuple[Any, Tensor]:
        """The output, and where each of our rows is in it."""
        inputs = batch.inputs
        self._same_document: Tensor = inputs.document[:, :, None] == inputs.document[:, None]
        visible = self._same_document & (inputs.rank[:, None] <= inputs.rank[:, :, None])
        arguments = {"input_ids": inputs.ids} | self.adapter.hf_inputs(self.config, batch, visible)
        if self.adapter.token_types:
            arguments["token_type_ids"] = inputs.segment.long()
        # XLNet's bi_data wants the rows that run forwards first.
        order = batch.backward.int().argsort(stable=True)
        carried = {"mems": self.memory} if self.memory else {}
        output = self.model(**{name: tensor[order] for name, tensor in arguments.items()}, **carried)
        self.next_memory = output.get("mems")
        return output, order.argsort()
