"""One two-way table per architecture, between our parameters and another program's."""

from maskwork.checkpoint.tables.bert import Bert, DistilBert
from maskwork.checkpoint.tables.elmo import Elmo
from maskwork.checkpoint.tables.gpt import Gpt
from maskwork.checkpoint.tables.t5 import T5
from maskwork.checkpoint.tables.table import Entry, Table
from maskwork.checkpoint.tables.xlnet import Xlnet
from maskwork.config import ModelConfig

TABLES = {table.model_type: table for table in (Xlnet(), T5(), Bert(), DistilBert(), Gpt(), Elmo())}

__all__ = ["TABLES", "Entry", "Table", "table_for"]


def table_for(config: ModelConfig) -> Table:
    if config.family in ("bert", "unilm"):
        return TABLES["bert" if config.segments else "distilbert"]
    return TABLES["gpt2" if config.family == "gpt" else config.family]
