"""The registry of built-in model families. It holds import paths, so that a name is checked without importing torch."""

FAMILIES = {
    "xlnet": "maskwork.models.families.xlnet:XLNET",
    "t5": "maskwork.models.families.t5:T5",
    "unilm": "maskwork.models.families.bert:UNILM",
    "bert": "maskwork.models.families.bert:BERT",
    "gpt": "maskwork.models.families.gpt:GPT",
    "elmo": "maskwork.models.families.elmo:ELMO",
    "modernbert": "maskwork.models.families.modernbert:MODERNBERT",
    "llama": "maskwork.models.families.llama:LLAMA",
}
