"""The registry of built-in model families. It holds import paths, so that a name is checked without importing torch."""

import pkgutil
import sys
from functools import cache
from typing import Any

FAMILIES = {
    "xlnet": "maskwork.models.families.xlnet:XLNET",
    "t5": "maskwork.models.families.t5:T5",
    "unilm": "maskwork.models.families.bert:UNILM",
    "bert": "maskwork.models.families.bert:BERT",
    "gpt": "maskwork.models.families.gpt:GPT",
    "elmo": "maskwork.models.families.elmo:ELMO",
    "modernbert": "maskwork.models.families.modernbert:MODERNBERT",
    "llama": "maskwork.models.families.llama:LLAMA",
    "gemma": "maskwork.models.families.gemma:GEMMA",
    "eurobert": "maskwork.models.families.eurobert:EUROBERT",
}


@cache
def load_family(family: str) -> Any:
    """A family's `ModelSpec`. A built-in one is imported, and torch with it; a user's must have been already."""
    if family in FAMILIES:
        return pkgutil.resolve_name(FAMILIES[family])
    module, _, name = family.partition(":")
    return getattr(sys.modules[module], name)
