"""Made-up crawls, and what became of them."""

import json
import random

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.prepare import job, parts
from maskwork.data_pipeline.prepare.curation import curator, scanning

SMALL = {
    (parts, "SHARD_CHARACTERS"): 9000,
    (parts, "PART_BYTES"): 40_000,
    (job, "_LEAST_TURN_BYTES"): 9000,
    (scanning, "SEGMENT_CHARACTERS"): 15_000,
    (curator, "BUCKET_KEYS"): 500,
    (curator, "_KEYS_PER_REQUEST"): 1,
}
"""With these, a few pages make several parts, turns, shards, segments and buckets."""


def make_small(set_value=setattr):
    for (module, name), value in SMALL.items():
        set_value(module, name, value)


def words(rng, count, chinese=False):
    if chinese:
        return [chr(rng.randrange(0x4E00, 0x9000)) for _ in range(count)]
    return ["".join(rng.choices("abcdefghiklmnoprstuw", k=rng.randint(3, 7))) for _ in range(count)]


def pages(count, seed=0, length=100):
    rng = random.Random(seed)
    return [" ".join(words(rng, length)) for _ in range(count)]


def write(path, texts):
    """As JSON Lines. `texts` is a list, or a dict by id."""
    by_id = texts if isinstance(texts, dict) else {f"{path.stem}{number}": text for number, text in enumerate(texts)}
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"id": name, "text": text}) + "\n" for name, text in by_id.items()))
    return path


def dumped(folder):
    return ["".join(parts) for parts in Corpus(folder).documents()]


def dropped(folder):
    """By id, each line of the lists."""
    lines = (json.loads(line) for path in sorted(folder.glob("dropped/*")) for line in path.read_text().splitlines())
    return {line["id"]: line for line in lines}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
