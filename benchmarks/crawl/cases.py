"""The texts, and the two programs that are timed on them."""

import json
import random
import re
import resource
import string
import time
from contextlib import contextmanager

from maskwork.data_pipeline.prepare.curation.options import Curation
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.prepare.stages import Executor
from maskwork.data_pipeline.readers import ReadOptions, find_inputs, read_pieces
from maskwork.data_pipeline.tokenizer.loading import parse_tokenizer


def pieces_of(files):
    return [piece.text for file in find_inputs(files) for piece in read_pieces(file, ReadOptions()) if piece.text]


def write_real(files, folder):
    """The text as it is, in documents of up to 8 kB."""
    (folder / "0.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in pieces_of(files)))


def write_crawl(files, folder, megabytes):
    """Pages of about 3 kB of shuffled sentences, in files of 100 MB. A tenth are copies, half of them exact.

    Every third sentence gets a word that no other has, as the web's vocabulary has no end.
    """
    sentences = [each for text in pieces_of(files) for each in re.split(r"(?<=[.!?])\s+", text) if 20 < len(each) < 400]
    rng, page = random.Random(0), ""
    for number in range(-(-megabytes // 100)):
        with (folder / f"{number}.jsonl").open("wb") as file:
            while file.tell() < min(100, megabytes - 100 * number) * 10**6:
                if (draw := rng.random()) > 0.1 or not page:
                    chosen = rng.choices(sentences, k=rng.randint(5, 45))
                    chosen[::3] = (
                        f"{''.join(rng.choices(string.ascii_lowercase, k=7))} {each}" for each in chosen[::3]
                    )
                    page = " ".join(chosen)
                record = {"id": f"<urn:uuid:{rng.getrandbits(144):036x}>", "text": "Home. " * (draw < 0.05) + page}
                file.write(json.dumps(record).encode() + b"\n")


def ours(folder, out, tokenizer, task):
    """Without a task, it only tokenises."""
    seconds, peaks = {}, {}

    @contextmanager
    def timed(title, total):
        start = time.process_time()
        yield lambda size: None
        seconds[title] = round(time.process_time() - start, 2)
        peaks[title] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

    curation = Curation("near", find_inputs([task])) if task else Curation()
    with timed("All", 0):
        loaded = parse_tokenizer(tokenizer.read_bytes(), str(tokenizer))
        manifest = Preparation(find_inputs([folder]), out, loaded, curation=curation).run(Executor(display=timed))
    kinds = {"shards": "*.tar", "surveys": "*.survey.*", "origins": "*.origins.*", "signatures": "signatures/*"}
    stored = {kind: sum(path.stat().st_size for path in out.glob(pattern)) for kind, pattern in kinds.items()}
    dropped = {reason: sum(counts.values()) for reason, counts in manifest.dropped.items()}
    sizes = {"tokens": manifest.tokens, "documents": manifest.documents, "text_bytes": manifest.text_bytes}
    return sizes | {"seconds": seconds, "peak_mib": peaks, "stored_bytes": stored, "dropped": dropped}


def datatroves(folder, out, tokenizer, task):
    """Its reader and its tokenizer step, without their shuffle."""
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    start = time.process_time()
    step = DocumentTokenizer(str(out), str(tokenizer), eos_token=None, shuffle_documents=False)
    step.run(JsonlReader(str(folder)).run())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return {"tokens": step.stats["tokens"].total, "seconds": round(time.process_time() - start, 2), "peak_mib": peak}
