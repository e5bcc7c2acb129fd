"""A state-dict adapter for each architecture that can be imported and exported. `adapter.py` says what one is."""

from typing import Any

from maskwork.checkpoint.hf.adapter import StateDictAdapter
from maskwork.checkpoint.hf.bert import BertAdapter, DistilBertAdapter
from maskwork.checkpoint.hf.elmo import ElmoAdapter
from maskwork.checkpoint.hf.eurobert import EuroBertAdapter
from maskwork.checkpoint.hf.gemma import GemmaAdapter
from maskwork.checkpoint.hf.gpt import GptAdapter
from maskwork.checkpoint.hf.llama import LlamaAdapter, MistralAdapter, Qwen2Adapter, Qwen3Adapter
from maskwork.checkpoint.hf.modernbert import ModernBertAdapter
from maskwork.checkpoint.hf.roberta import RobertaAdapter, XlmRobertaAdapter
from maskwork.checkpoint.hf.t5 import Mt5Adapter, T5Adapter
from maskwork.checkpoint.hf.xlnet import XlnetAdapter
from maskwork.config import ModelConfig
from maskwork.errors import UserError
from maskwork.models import get_model_spec

_CLASSES = (
    *(XlnetAdapter, T5Adapter, Mt5Adapter, GptAdapter, ElmoAdapter),
    *(BertAdapter, DistilBertAdapter, RobertaAdapter, XlmRobertaAdapter, ModernBertAdapter),
    *(LlamaAdapter, MistralAdapter, Qwen2Adapter, Qwen3Adapter, GemmaAdapter, EuroBertAdapter),
)
ADAPTERS: dict[str, StateDictAdapter[Any]] = {adapter.model_type: adapter() for adapter in _CLASSES}


def adapter_for(config: ModelConfig) -> StateDictAdapter[Any]:
    """The adapter that the family's `ModelSpec` names."""
    name_adapter = get_model_spec(config.family).adapter
    if name_adapter is None or name_adapter(config) not in ADAPTERS:
        raise UserError(
            f"The family {config.family} has no state-dict adapter, so it cannot be exported or aligned. "
            f"If it computes what one of these does, name that as its ModelSpec's `adapter`: {', '.join(ADAPTERS)}."
        )
    return ADAPTERS[name_adapter(config)]
