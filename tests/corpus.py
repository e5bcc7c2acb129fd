"""Small texts and runs that tests share."""

import pydoc_data.topics

FAMILIES = ("xlnet", "t5", "unilm", "bert", "gpt", "elmo")
TRANSFORMERS = FAMILIES[:-1]


def documents():
    """Real English that every Python has."""
    return [text[:2500] for text in dict.fromkeys(text for _, text in sorted(pydoc_data.topics.topics.items()))]


def tiny(family, corpus, out, *overrides):
    """Odd sizes, dropout, and a clip that always acts."""
    shape = ["model.width=32", "model.ffn=48", "model.layers=2" if family in ("t5", "elmo") else "model.layers=3"]
    return [
        "train",
        f"{family}-tiny",
        f"data.train={corpus}",
        f"out={out}",
        *shape,
        "data.seq_len=21",
        "batch.global_size=12",
        "optimizer.clip=0.05",
        "optimizer.warmup=2",
        "optimizer.eps=1e-4",
        "train.steps=6",
        "train.valid_every=3",
        "train.valid_batches=2",
        "monitoring.port=0",
        *overrides,
    ]
