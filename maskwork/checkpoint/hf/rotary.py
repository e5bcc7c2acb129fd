"""The options that transformers' models with rotary positions share: the rotation, and which layers have a window."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from maskwork.checkpoint.hf.config import HFConfig
from maskwork.errors import UserError
from maskwork.models.families.gemma import GemmaConfig
from maskwork.models.families.llama import LlamaConfig
from maskwork.models.families.modernbert import ModernBertConfig
from maskwork.models.settings import RopeScaling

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


_ORIGINAL_LENGTH = "original_max_position_embeddings"
_OUR_KEYS = {FULL: ("rope_base", "rope_scaling"), SLIDING: ("local_rope_base", "local_rope_scaling")}


def rotation(hf_config: HFConfig) -> dict[str, Any]:
    """`model.rope_base` and `model.rope_scaling`. As in transformers, the older section hides the newer one."""
    sections = [key for key in ("rope_scaling", "rope_parameters") if hf_config.get(key)]
    rope = hf_config.section(sections[0]) if sections else HFConfig({})
    scaling = _scaling(rope, hf_config, hf_config.get(_ORIGINAL_LENGTH))
    return {"rope_base": _base(rope, hf_config, "rope_theta", 10_000), "rope_scaling": scaling}


def rotations_by_kind(
    hf_config: HFConfig, older: Mapping[str, tuple[str, float]], scaled: Sequence[str]
) -> dict[str, Any]:
    """The rotations of layers with and without a window.

    `older` has the key and the default of each kind's base in older files, whose `rope_scaling` acts on the `scaled`.
    """
    by_kind = hf_config.section("rope_parameters") if hf_config.get("rope_parameters") else HFConfig({})
    settings: dict[str, Any] = {}
    for kind, (base_key, scaling_key) in _OUR_KEYS.items():
        rope = by_kind.section(kind) if by_kind.get(kind) else HFConfig({})
        if hf_config.get("rope_scaling") and kind in scaled:
            rope.update(hf_config["rope_scaling"])
        rope.require(truncate=True)  # For these models transformers would not find another value.
        settings |= {base_key: _base(rope, hf_config, *older[kind]), scaling_key: _scaling(rope, hf_config)}
    return settings


def _base(rope: HFConfig, hf_config: HFConfig, older_key: str, default: float) -> Any:
    """The base of the rotation: that in its section, or else that under the key which older files have."""
    base = rope.get("rope_theta", hf_config.get(older_key, default))
    if base is None:
        raise UserError(f"Its configuration has a rope_theta or {older_key} of null. Give the base of the rotation.")
    return base


def _scaling(rope: HFConfig, hf_config: HFConfig, length: int | None = None) -> dict[str, Any] | None:
    """Our keys for a section's scaling. Older files call its kind `type`."""
    rope.require(partial_rotary_factor=1)
    kind, supported = rope.get("rope_type", rope.get("type", "default")), ("default", "linear", "yarn", "llama3")
    if kind not in supported:
        raise UserError(
            f"Its rope_parameters or rope_scaling has rope_type={kind!r}; these are supported: {', '.join(supported)}."
        )
    if kind == "default":
        return None
    longest, stated = hf_config.values.get("max_position_embeddings"), rope.get(_ORIGINAL_LENGTH)
    if kind == "linear":
        return {"type": kind, "factor": rope["factor"], "original_length": stated or longest or 0}
    length = length or stated or hf_config.values["max_position_embeddings"]
    factor = rope["factor"] or hf_config.values["max_position_embeddings"] / length
    own = {key: rope.get(key) for key in RopeScaling(type=kind).own_keys if rope.get(key) is not None}
    if kind == "yarn" and all(weights := [rope.get("mscale"), rope.get("mscale_all_dim")]):
        above, below = (1 + 0.1 * weight * math.log(factor) for weight in weights)
        own.setdefault("attention_factor", above / below)
    return {"type": kind, "factor": factor, "original_length": length, **own}


def scaling_to_hf(scaling: RopeScaling | None) -> dict[str, Any] | None:
    if not scaling:
        return None
    own = scaling.model_dump(include=set(scaling.own_keys), exclude_defaults=scaling.type == "yarn")
    length = {} if scaling.type == "linear" else {_ORIGINAL_LENGTH: scaling.original_length}
    return {"rope_type": scaling.type, "factor": scaling.factor, **own, **length}


def scalings_by_kind_to_hf(config: ModernBertConfig | GemmaConfig, older: bool) -> dict[str, Any]:
    """`older` says that the one `rope_scaling` of older files, which every version reads, can stand for both kinds'."""
    by_kind = {kind: (config.get(base), config.get(scaling)) for kind, (base, scaling) in _OUR_KEYS.items()}
    if any(scaling and not scaling.truncate for _, scaling in by_kind.values()):
        raise UserError("For a model with two kinds of layer, transformers ignores a scaling's truncate=false.")
    if older:
        return {"rope_scaling": scaling_to_hf(config.rope_scaling)} if config.rope_scaling else {}
    sections = {
        kind: {"rope_type": "default", "rope_theta": base} | (scaling_to_hf(scaling) or {})
        for kind, (base, scaling) in by_kind.items()
    }
    return {"rope_parameters": sections}


def global_layers(hf_config: HFConfig, otherwise: Sequence[int]) -> tuple[int, ...]:
    """The layers without a window: those that `layer_types` names, if it is there."""
    kinds = hf_config.get("layer_types")
    if kinds is None:
        return tuple(otherwise)
    if len(kinds) != hf_config["num_hidden_layers"] or not set(kinds) <= {FULL, SLIDING}:
        raise UserError(f"Its layer_types must be {FULL} or {SLIDING} for each layer, not {kinds}.")
    return tuple(index for index, kind in enumerate(kinds) if kind == FULL)


def layer_types(config: LlamaConfig | ModernBertConfig | GemmaConfig) -> list[str]:
    return [SLIDING if config.window and index not in config.global_layers else FULL for index in range(config.layers)]
