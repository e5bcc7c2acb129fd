"""One two-way table per architecture, between our parameters and another program's."""

from maskwork.checkpoint.tables.bert import Bert, DistilBert
from maskwork.checkpoint.tables.elmo import Elmo
from maskwork.checkpoint.tables.gpt import Gpt
from maskwork.checkpoint.tables.t5 import T5
from maskwork.checkpoint.tables.table import Entry, Table
from maskwork.checkpoint.tables.xlnet import Xlnet
from maskwork.config import ModelConfig
from maskwork.errors import UserError

TABLES = {table.model_type: table for table in (Xlnet(), T5(), Bert(), DistilBert(), Gpt(), Elmo())}

__all__ = ["TABLES", "Entry", "Table", "table_for"]


def table_for(config: ModelConfig) -> Table:
    if config.family in ("bert", "unilm"):
        return TABLES["bert" if config.segments else "distilbert"]
    if (kind := "gpt2" if config.family == "gpt" else config.family) not in TABLES:
        raise UserError(f"The {config.family} family has no table, so it cannot be exported.")
    return TABLES[kind]
