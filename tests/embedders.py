"""Pairs of a query and a document, and contrastive runs on them, that tests share."""

import json
import re

from tests.corpus import documents, tiny


def pairs(count, negatives=lambda number: 0):
    """Distinct sentences of real English, cut in two. Pair n has `negatives(n)` other sentences' ends as negatives."""
    sentences = (each.split() for text in documents() for each in re.split(r"(?<=\.)\s", text))
    halves = {" ".join(words[:4]): " ".join(words[4:16]) for words in sentences if len(words) > 6}
    queries = {document: query for query, document in halves.items()}
    others = iter(list(queries)[count:] * 10)
    return [
        {"query": query, "document": document, "hard": [next(others) for _ in range(negatives(number))]}
        for number, (document, query) in enumerate(list(queries.items())[:count])
    ]


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def source(path, **changes):
    return {"path": str(path), "input": "query", "target": "document", "negatives": "hard"} | changes


def contrastive(family, sources, out, *overrides):
    """`tiny`'s run, with a vocabulary that no tensor group divides."""
    return tiny(family, json.dumps(sources), out, "objective.name=contrastive", "data.vocab_size=601", *overrides)
