"""The options that transformers' models with rotary positions share: the rotation, and which layers have a window."""

from collections.abc import Sequence
from typing import Any

from maskwork.checkpoint.hf.config import HFConfig
from maskwork.errors import UserError
from maskwork.models.families.llama import LlamaConfig
from maskwork.models.families.modernbert import ModernBertConfig

FULL, SLIDING = "full_attention", "sliding_attention"
"""Its two kinds of layer."""

SIZES = {
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "intermediate_size": "ffn",
    "vocab_size": "vocab_size",
}
"""Our names for its options of size."""


def rope_type(rope: HFConfig, *supported: str) -> str:
    """The kind of rotation that a section of options names. Older files call the key `type`."""
    rope.require(partial_rotary_factor=1)
    kind: str = rope.get("rope_type", rope.get("type", "default"))
    if kind not in supported:
        raise UserError(
            f"Its rope_parameters or rope_scaling has rope_type={kind!r}; these are supported: {', '.join(supported)}."
        )
    return kind


def rope_base(rope: HFConfig, hf_config: HFConfig, older_key: str, default: float) -> Any:
    """The base of the rotation: that in its section, or else that under the key which older files have."""
    base = rope.get("rope_theta", hf_config.get(older_key, default))
    if base is None:
        raise UserError(f"Its configuration has a rope_theta or {older_key} of null. Give the base of the rotation.")
    return base


def global_layers(hf_config: HFConfig, otherwise: Sequence[int]) -> tuple[int, ...]:
    """The layers without a window: those that `layer_types` names, if it is there."""
    kinds = hf_config.get("layer_types")
    if kinds is None:
        return tuple(otherwise)
    if len(kinds) != hf_config["num_hidden_layers"] or not set(kinds) <= {FULL, SLIDING}:
        raise UserError(f"Its layer_types must be {FULL} or {SLIDING} for each layer, not {kinds}.")
    return tuple(index for index, kind in enumerate(kinds) if kind == FULL)


def layer_types(config: LlamaConfig | ModernBertConfig) -> list[str]:
    return [SLIDING if config.window and index not in config.global_layers else FULL for index in range(config.layers)]
