"""The Llamas with experts in transformers: Mixtral, Qwen3-MoE and OLMoE.

In memory it stacks a layer's experts, and so do the entries. Its files have tensors for each expert.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor

from maskwork.checkpoint.hf.adapter import Entry
from maskwork.checkpoint.hf.config import HFConfig
from maskwork.checkpoint.hf.llama import LlamaAdapter, decoder_classes, window_from_hf, window_to_hf
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.errors import UserError
from maskwork.models.families.llama import LlamaConfig

_STACKED = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)")


class _ExpertsAdapter(LlamaAdapter):
    """What the three share."""

    inert = LlamaAdapter.inert | {"output_router_logits"}
    matrices: ClassVar[dict[str, tuple[str, ...]]] = {
        "gate_up_proj": ("gate_proj", "up_proj"),
        "down_proj": ("down_proj",),
    }
    """For each stacked tensor, an expert's matrices in the files."""
    module_in_files: ClassVar[str] = "mlp"
    defaults: ClassVar[dict[str, Any]]
    """Those of its options, where they are not Llama's."""

    def entries(self, config: LlamaConfig) -> Iterator[Entry]:
        yield from super().entries(config)
        for index in config.expert_layers:
            theirs, ours = f"model.layers.{index}.mlp", f"blocks.{index}.feed_forward"
            yield Entry(f"{theirs}.gate.weight", f"{ours}.router.weight")
            yield Entry(f"{theirs}.experts.gate_up_proj", f"{ours}.experts.expand", f"{ours}.experts.gate", dim=1)
            yield Entry(f"{theirs}.experts.down_proj", f"{ours}.experts.contract", transposed=True)

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        hf_config.update(self.defaults | dict(hf_config.values))
        settings = super().from_hf_config(hf_config, tensors) | self._own_settings(hf_config)
        count = hf_config.get("num_local_experts", hf_config["num_experts"])  # Each architecture takes both names.
        tensors.rename(lambda name: name.replace(f".{self.module_in_files}.", ".mlp."))
        for index in set(range(settings["layers"])) - set(settings.get("dense_layers", ())):
            scope = f"model.layers.{index}.mlp.experts"
            for stacked in self.matrices:
                tensors.stack(f"{scope}.{stacked}", [self._pieces(scope, stacked, n) for n in range(count)])
        names = {"num_experts_per_tok": "experts_per_token", "router_aux_loss_coef": "balance_loss"}
        return settings | hf_config.renamed(names) | {"experts": count}

    def to_hf_config(self, config: LlamaConfig) -> dict[str, Any]:
        if lacking := [key for key, is_set in self._unsupported(config).items() if is_set]:
            raise UserError(
                f"transformers has no class for this model: with its model.qk_norm it would be a {self.model_type}, "
                f"which cannot have {' or '.join(lacking)}."
            )
        routing = {"num_experts_per_tok": config.experts_per_token, "router_aux_loss_coef": config.balance_loss}
        return super().to_hf_config(config) | routing | self._own_options(config)

    def in_files(self, hf_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        named = [(hf_name, tensor)]
        if match := _STACKED.fullmatch(hf_name):
            names = [name for expert in range(len(tensor)) for name in self._pieces(match[1], match[2], expert)]
            named = list(zip(names, tensor.flatten(0, 1).chunk(len(names)), strict=True))
        for name, values in named:  # safetensors refuses tensors that share memory.
            yield name.replace(".mlp.", f".{self.module_in_files}."), values.clone() if match else values

    def _pieces(self, scope: str, stacked: str, expert: int) -> list[str]:
        return [f"{scope}.{expert}.{matrix}.weight" for matrix in self.matrices[stacked]]

    @abstractmethod
    def _own_settings(self, hf_config: HFConfig) -> dict[str, Any]:
        """Its part of `from_hf_config`."""

    @abstractmethod
    def _own_options(self, config: LlamaConfig) -> dict[str, Any]:
        """Its part of `to_hf_config`."""

    def _unsupported(self, config: LlamaConfig) -> dict[str, object]:
        """The settings that it has no option for, and whether the model has each."""
        return {"model.qkv_bias": config.qkv_bias, "model.global_layers": config.window and config.global_layers}


class MixtralAdapter(_ExpertsAdapter):
    """Mixtral: experts in every layer, whose weights always sum to 1."""

    model_type = "mixtral"
    hf_classes = decoder_classes("Mixtral")
    hf_block = "MixtralDecoderLayer"
    inert = _ExpertsAdapter.inert | {"router_jitter_noise"}  # It acts only in training.
    matrices = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
    module_in_files = "block_sparse_moe"
    defaults = {
        "num_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001, "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None,
    }  # fmt: skip

    def _own_settings(self, hf_config: HFConfig) -> dict[str, Any]:
        return {"window": window_from_hf(hf_config)}

    def _own_options(self, config: LlamaConfig) -> dict[str, Any]:
        return {
            "num_local_experts": config.experts,
            "intermediate_size": config.expert_inner,
            "sliding_window": window_to_hf(config),
        }

    def _unsupported(self, config: LlamaConfig) -> dict[str, object]:
        own = {"model.dense_layers": config.dense_layers, "model.rescale_routing=false": not config.rescale_routing}
        return super()._unsupported(config) | own


class Qwen3MoeAdapter(_ExpertsAdapter):
    """Qwen3-MoE: Qwen3's norms, experts of a size of their own, and perhaps some dense layers."""

    model_type = "qwen3_moe"
    hf_classes = decoder_classes("Qwen3Moe")
    hf_block = "Qwen3MoeDecoderLayer"
    inert = _ExpertsAdapter.inert | {"max_window_layers"}  # Unlike in Qwen3, a window is in every layer.
    defaults = {
        "num_experts": 128, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.001, "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
    }  # fmt: skip

    def _own_settings(self, hf_config: HFConfig) -> dict[str, Any]:
        listed, period = hf_config.get("mlp_only_layers") or (), hf_config.get("decoder_sparse_step", 1)
        window = window_from_hf(hf_config)
        return {
            "qk_norm": True,
            "window": window if hf_config.get("use_sliding_window") else 0,
            "expert_ffn": hf_config["moe_intermediate_size"],
            "dense_layers": [n for n in range(hf_config["num_hidden_layers"]) if n in listed or (n + 1) % period],
            "rescale_routing": bool(hf_config.get("norm_topk_prob")),
        }

    def _own_options(self, config: LlamaConfig) -> dict[str, Any]:
        return {
            "num_experts": config.experts,
            "moe_intermediate_size": config.expert_inner,
            "mlp_only_layers": list(config.dense_layers),
            "norm_topk_prob": config.rescale_routing,
            "use_sliding_window": bool(config.window),
            "sliding_window": window_to_hf(config),
        }


class OlmoeAdapter(_ExpertsAdapter):
    """OLMoE: experts in every layer, and queries and keys that are normalised across all heads."""

    model_type = "olmoe"
    hf_classes = {"lm": "OlmoeForCausalLM", "none": "OlmoeModel"}
    hf_block = "OlmoeDecoderLayer"
    head_tensors = {"lm": LlamaAdapter.head_tensors["lm"]}
    fixed = LlamaAdapter.fixed | {"clip_qkv": None}
    defaults = {"num_experts": 64, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.01, "rms_norm_eps": 1e-5}

    def _own_settings(self, hf_config: HFConfig) -> dict[str, Any]:
        return {"qk_norm": "across_heads", "rescale_routing": bool(hf_config.get("norm_topk_prob"))}

    def _own_options(self, config: LlamaConfig) -> dict[str, Any]:
        return {
            "num_experts": config.experts,
            "intermediate_size": config.expert_inner,
            "norm_topk_prob": config.rescale_routing,
        }

    def _unsupported(self, config: LlamaConfig) -> dict[str, object]:
        return super()._unsupported(config) | {
            "model.dense_layers": config.dense_layers,
            "model.window": config.window,
            "a model.head_size other than width / heads": config.heads * config.head_size != config.width,
            "a classifier": config.head not in self.hf_classes,
        }
