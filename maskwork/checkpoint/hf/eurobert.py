"""EuroBERT in transformers, whose options and tensors are Llama's."""

from collections.abc import Iterator, Mapping
from typing import Any

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig
from maskwork.checkpoint.hf.llama import (
    BLOCK,
    OUTPUT,
    LlamaAdapter,
    block_from_hf,
    block_to_hf,
    decoder_entries,
    decoder_head_settings,
)
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.errors import UserError
from maskwork.models.families.eurobert import EuroBertConfig

_POOLING = {"late": "late", "mean": "mean", "bos": "first"}


class EuroBertAdapter(StateDictAdapter[EuroBertConfig]):
    model_type = "eurobert"
    hf_classes = {"lm": "EuroBertForMaskedLM", "classify": "EuroBertForSequenceClassification", "none": "EuroBertModel"}
    hf_block = "EuroBertDecoderLayer"
    head_tensors = {"classify": "classifier.weight", "lm": OUTPUT}
    prefix = "model."
    rotary = True
    buffers, fixed, inert = LlamaAdapter.buffers, LlamaAdapter.fixed, LlamaAdapter.inert | {"mask_token_id"}

    def own_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """The published files name the code that they came with, before transformers had the architecture."""
        return {key: value for key, value in options.items() if key != "auto_map"}

    def entries(self, config: EuroBertConfig) -> Iterator[Entry]:
        yield from decoder_entries(config, BLOCK, classes="classifier")
        yield from modules({"dense": "task.dense"})

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        if (pooling := hf_config.get("classifier_pooling", "late")) not in _POOLING:
            raise UserError(f"Its configuration has classifier_pooling={pooling!r}; late, mean and bos are supported.")
        head = decoder_head_settings(self, hf_config, tensors, tied=False)
        return block_from_hf(hf_config, "eurobert", norm_eps=1e-5) | head | {"pooling": _POOLING[pooling]}

    def to_hf_config(self, config: EuroBertConfig) -> dict[str, Any]:
        if config.width % config.heads:
            raise UserError(f"In transformers a EuroBERT's heads must divide its width; {config.heads} do not.")
        pooling = next(key for key, name in _POOLING.items() if name == config.pooling)
        return block_to_hf(config) | {"classifier_pooling": pooling}

    def token_ids(self, named: Mapping[str, int]) -> dict[str, int | None]:
        mask = {"mask_token_id": named["mask"]} if "mask" in named else {}
        return {**super().token_ids(named), **mask}
