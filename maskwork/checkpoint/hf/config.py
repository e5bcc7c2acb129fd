"""Another program's configuration file, and the options that several architectures share."""

import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from maskwork.data_pipeline.tokenizer.published import GENERATION_DEFAULTS, TOKEN_IDS
from maskwork.errors import UserError
from maskwork.models import get_model_spec

BOOKKEEPING = frozenset(
    {"model_type", "architectures", "tokenizer_class", "transformers_version", "dtype", "torch_dtype"}
)
"""Options that describe the files. An export writes its own. So it is with every name that starts with "_"."""
LABELS = frozenset({"id2label", "label2id", "num_labels", "problem_type", "finetuning_task"})
"""Options that describe a task's head, and go when it goes."""
INERT = frozenset({
    # What transformers returns, and how it schedules the same computation.
    "return_dict", "output_attentions", "output_hidden_states", "output_past", "use_cache", "attn_implementation",
    "chunk_size_feed_forward", "gradient_checkpointing", "torchscript", "use_bfloat16", "tf_legacy_loss", "xla_device",
    # Read by its tokenizers, generation and pipelines, and not by the model.
    *TOKEN_IDS, *GENERATION_DEFAULTS, "eos_token_ids", "task_specific_params", "prefix",
    # For training, where the run's own settings decide.
    "initializer_range", "classifier_dropout",
    # Left by other libraries.
    "name_or_path", "sentence_transformers", "sbert_ce_default_activation_function", "transformers.js_config",
})  # fmt: skip
"""Options that change no output of any architecture."""

# By transformers' name. An export takes the first name that fits.
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_python": "gelu", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")


class HFConfig:
    """The options in a config.json, or in ELMo's options.json. It notes each that is read, so that none is missed."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self._read: set[str] = set()
        self._sections: dict[str, HFConfig] = {}

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.values else default

    def section(self, key: str) -> "HFConfig":
        """The options nested under a key."""
        return self._sections.setdefault(key, HFConfig(self[key]))

    def update(self, values: Mapping[str, Any]) -> None:
        self.values = {**self.values, **values}

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        """These options, which must be there, under our names for them."""
        return {name: self[key] for key, name in names.items()}

    def require(self, **supported: Any) -> None:
        """Refuse a model that gives any of these options another value."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise UserError(f"Its configuration has {key}={self[key]!r}; only {value!r} is supported.")

    def activation(self, key: str, default: str, family: str) -> str:
        """Our name for the activation that an option names, which must be one that the family has."""
        hf_name = self.get(key, default)
        ours = get_args(get_model_spec(family).config_class.model_fields["activation"].annotation)
        supported = [other for other, name in _ACTIVATIONS.items() if name in ours]
        if hf_name not in supported:
            raise UserError(f"Its configuration has {key}={hf_name!r}; these are supported: {', '.join(supported)}.")
        return _ACTIVATIONS[hf_name]

    def is_causal(self) -> bool:
        """Whether a decoder attends as usual. With is_causal=False, transformers lets it see both ways."""
        return bool(self.get("is_causal", True))

    def unread(self) -> dict[str, Any]:
        """The options that nothing has asked for. Nested ones have dotted names."""
        unread = {key: value for key, value in self.values.items() if key not in self._read}
        for name, section in self._sections.items():
            unread |= {f"{name}.{key}": value for key, value in section.unread().items()}
        return unread


def activation_to_hf(name: str) -> str:
    return next(hf_name for hf_name in _ACTIVATIONS if _ACTIVATIONS[hf_name] == name)


# transformers' loading, its masks, its caches and its rotations read these, whatever the architecture.
_ANYWHERE = frozenset({
    "quantization_config", "auto_map", "per_layer_config", "is_causal", "sliding_window", "attention_chunk_size",
    "num_kv_shared_layers", "partial_rotary_factor",
})  # fmt: skip
_READ = re.compile(r"""config\.(\w+)|attr\([\w.]*config, ["'](\w+)|kwargs\.(?:get|pop)\(["'](\w+)""")


def changing_options(model_type: str, options: Mapping[str, Any]) -> list[str]:
    """Those of the options that the installed transformers reads, and that are not at its defaults.

    No list of harmless options would ever be complete.
    """
    from transformers import AutoConfig  # It takes seconds, and most files have no unknown option.

    usual = AutoConfig.for_model(model_type)
    source = Path(inspect.getfile(type(usual)))
    code = source.read_text("utf-8") + source.with_name(source.name.replace("configuration", "modeling")).read_text(
        "utf-8"
    )
    read = {*_ANYWHERE, *usual.attribute_map, *("".join(groups) for groups in _READ.findall(code))}
    return [key for key, value in options.items() if key in read and value != getattr(usual, key, None)]


def versions_needed(hf_config: dict[str, Any]) -> Iterator[str]:
    """Any other export gives the same results in transformers 4.57. Most of these would open there, and say nothing."""
    if hf_config["model_type"] == "eurobert":
        yield "This model needs transformers 5.3 or later: earlier ones lack its architecture."
    elif "rope_parameters" in hf_config:
        has_yarn = any(each["rope_type"] == "yarn" for each in hf_config["rope_parameters"].values())
        version = "5, in a release after 5.3, such as 5.27" if has_yarn else "5.3 or later"
        yield f"This model needs transformers {version}, to scale the positions of each kind of layer by itself."
    if hf_config.get("is_causal") is False and hf_config["model_type"] != "modernbert":
        version = "5.3" if hf_config["model_type"] == "gpt2" else "5.2"
        yield f"This model needs transformers {version} or later: earlier ones ignore `is_causal`, and run it causally."
    if hf_config["model_type"] == "modernbert" and "global_attn_every_n_layers" not in hf_config:
        yield "This model needs transformers 5.1 or later: earlier ones give other layers its sliding window."
