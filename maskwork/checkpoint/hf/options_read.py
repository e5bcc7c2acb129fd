"""Which options transformers reads for an architecture. No list of harmless ones would ever be complete."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Its loading, its masks, its caches and its rotations read these, whatever the architecture.
_ANYWHERE = frozenset({
    "quantization_config", "auto_map", "per_layer_config", "is_causal", "sliding_window", "attention_chunk_size",
    "num_kv_shared_layers", "partial_rotary_factor",
})  # fmt: skip
_READ = re.compile(r"""config\.(\w+)|attr\([\w.]*config, ["'](\w+)|kwargs\.(?:get|pop)\(["'](\w+)""")


def changing_options(model_type: str, options: Mapping[str, Any]) -> list[str]:
    """Those of the options that the installed transformers reads, and that are not at its defaults."""
    from transformers import AutoConfig  # It takes seconds, and most files have no unknown option.

    usual = AutoConfig.for_model(model_type)
    source = Path(inspect.getfile(type(usual)))
    code = source.read_text("utf-8") + source.with_name(source.name.replace("configuration", "modeling")).read_text(
        "utf-8"
    )
    read = {*_ANYWHERE, *usual.attribute_map, *("".join(groups) for groups in _READ.findall(code))}
    return [key for key, value in options.items() if key in read and value != getattr(usual, key, None)]
