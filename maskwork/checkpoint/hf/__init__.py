"""A state-dict adapter for each architecture that can be imported and exported. `adapter.py` says what one is."""

from functools import lru_cache
from typing import Any

from maskwork.checkpoint.hf.adapter import StateDictAdapter
from maskwork.checkpoint.hf.bert import BertAdapter, DistilBertAdapter, ElectraAdapter
from maskwork.checkpoint.hf.elmo import ElmoAdapter
from maskwork.checkpoint.hf.eurobert import EuroBertAdapter
from maskwork.checkpoint.hf.experts import MixtralAdapter, OlmoeAdapter, Qwen3MoeAdapter
from maskwork.checkpoint.hf.gemma import GemmaAdapter
from maskwork.checkpoint.hf.gpt import GptAdapter
from maskwork.checkpoint.hf.llama import LlamaAdapter, MistralAdapter, Qwen2Adapter, Qwen3Adapter
from maskwork.checkpoint.hf.modernbert import ModernBertAdapter
from maskwork.checkpoint.hf.roberta import RobertaAdapter, XlmRobertaAdapter
from maskwork.checkpoint.hf.t5 import Mt5Adapter, T5Adapter
from maskwork.checkpoint.hf.xlnet import XlnetAdapter
from maskwork.config import FAMILIES, ModelConfig
from maskwork.errors import UserError
from maskwork.models import build_model, get_model_spec

_CLASSES = (
    *(XlnetAdapter, T5Adapter, Mt5Adapter, GptAdapter, ElmoAdapter),
    *(BertAdapter, DistilBertAdapter, ElectraAdapter, RobertaAdapter, XlmRobertaAdapter, ModernBertAdapter),
    *(LlamaAdapter, MistralAdapter, Qwen2Adapter, Qwen3Adapter, GemmaAdapter, EuroBertAdapter),
    *(MixtralAdapter, Qwen3MoeAdapter, OlmoeAdapter),
)
ADAPTERS: dict[str, StateDictAdapter[Any]] = {adapter.model_type: adapter() for adapter in _CLASSES}


def adapter_for(config: ModelConfig) -> StateDictAdapter[Any]:
    """The adapter that the family's `ModelSpec` names."""
    spec = get_model_spec(config.family)
    # A spec that was made by `replace` still has the adapter of the family that it was made from.
    owner = next((other for other in map(get_model_spec, FAMILIES) if other.adapter is spec.adapter), spec)
    if spec.adapter is None or owner.layers is not spec.layers or spec.adapter(config) not in ADAPTERS:
        raise UserError(
            f"The family {config.family} has no state-dict adapter of its own, so it cannot be exported or aligned. "
            f"If it computes what one of these does, name that as its ModelSpec's `adapter`: {', '.join(ADAPTERS)}."
        )
    adapter = ADAPTERS[spec.adapter(config)]
    covered = {name for entry in adapter.entries(config) for name in entry.names}
    if lost := [name for name in _backbone(config) if name not in covered]:
        if any(".experts." in name for name in lost):
            raise UserError(
                f"transformers has no class for a {config.family} with experts, so it cannot be exported or aligned. "
                "Give the run's folder to maskwork's other commands, or to maskwork.load."
            )
        raise UserError(
            f"The family {config.family} cannot be exported or aligned as {adapter.model_type}, which has no place "
            f"for {len(lost)} of its parameters: {', '.join(lost[:3])}."
        )
    return adapter


def export_problem(config: ModelConfig) -> str | None:
    """Why no other program has this model, if none does."""
    try:
        adapter_for(config).to_hf_config(config)
    except UserError as error:
        return str(error)
    return None


@lru_cache(maxsize=4)
def _backbone(config: ModelConfig) -> list[str]:
    return list(build_model(config.changed(head="none")).params.specs)
