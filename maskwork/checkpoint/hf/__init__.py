"""One two-way table per architecture, between our parameters and another program's."""

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter
from maskwork.checkpoint.hf.bert import Bert, DistilBert
from maskwork.checkpoint.hf.elmo import Elmo
from maskwork.checkpoint.hf.gpt import Gpt
from maskwork.checkpoint.hf.t5 import T5
from maskwork.checkpoint.hf.xlnet import Xlnet
from maskwork.config import ModelConfig
from maskwork.errors import UserError

ADAPTERS = {table.model_type: table for table in (Xlnet(), T5(), Bert(), DistilBert(), Gpt(), Elmo())}

__all__ = ["TABLES", "Entry", "Table", "table_for"]


def adapter_for(config: ModelConfig) -> StateDictAdapter:
    if config.family in ("bert", "unilm"):
        return ADAPTERS["bert" if config.segments else "distilbert"]
    if (kind := "gpt2" if config.family == "gpt" else config.family) not in ADAPTERS:
        raise UserError(f"The {config.family} family has no table, so it cannot be exported.")
    return ADAPTERS[kind]
