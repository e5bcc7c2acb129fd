"""What a mixture of many sources adds to a rank: seconds to the first step, and memory after 600 batches.

Each case is the real trainer in a process of its own, with a vocabulary of 32,000 and 32 rows of 512 tokens. From its
first step on it only reads. Prepared sources have full-sized blocks, and are links to the same shards.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from collections import deque
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.common import made_up_text, print_table
from benchmarks.peak import peak_kib
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.shard_format import MANIFEST, CorpusManifest, ShardWriter
from maskwork.data_pipeline.split import split_by_content
from maskwork.data_pipeline.tokenizer.training import SMALLEST, train_tokenizer
from maskwork.io.object_store import ObjectStore
from maskwork.rows.packing import DOCUMENT, WORD, Text

_ROWS, _BATCHES = 32, 600
_SHARDS, _BLOCKS, _BLOCK_TOKENS = 4, 64, 1 << 15


def write_sources(folder: Path, count: int) -> None:
    """`prepared-N` and `raw-N.txt`."""
    text = made_up_text(2_000_000)
    tokenizer, shared = train_tokenizer([text], 32000), folder / "shared"
    shared.mkdir()
    tokenizer.save(str(shared / "tokenizer.json"), pretty=False)
    shards, tokens = [], _BLOCKS * _BLOCK_TOKENS
    for number in range(_SHARDS):
        writer = ShardWriter(shared / f"{number}.tar", _BLOCK_TOKENS, unknown=-1)
        ids = np.random.default_rng(number).integers(SMALLEST, tokenizer.get_vocab_size(), tokens, np.uint16)
        writer.add(Text(ids, np.where(np.arange(tokens) % 1000, WORD, WORD | DOCUMENT).astype(np.uint8)))
        shards.append(writer.finish())
    manifest = CorpusManifest(
        documents=1,
        tokens=_SHARDS * tokens,
        block_tokens=_BLOCK_TOKENS,
        valid_blocks=2,
        vocab_size=tokenizer.get_vocab_size(),
        tokenizer_sha256=hashlib.sha256((shared / "tokenizer.json").read_bytes()).hexdigest(),
        shards=shards,
    )
    manifest.split_sha256 = split_by_content(Corpus(shared, manifest=manifest)).save(ObjectStore(str(shared)))
    for number in range(count):
        (source := folder / f"prepared-{number}").mkdir()
        for path in shared.iterdir():
            (source / path.name).symlink_to(path)
        (source / MANIFEST).write_text(manifest.model_dump_json())
        (folder / f"raw-{number}.txt").write_text(text[number * 1000 :][:150_000])


def measure(folder: Path, pattern: str, count: int) -> None:
    """In a fresh process. The seconds are CPU time, imports included."""
    import maskwork
    from maskwork.training.trainer import Trainer

    def read_on(trainer: Trainer, *arguments: object) -> None:
        started = time.process_time()
        deque(islice(trainer.mixture.batches(trainer.rows), _BATCHES), maxlen=0)
        batch_ms = 1000 * (time.process_time() - started) / _BATCHES
        figures = {"Start, s": f"{started:.1f}", "A batch, ms": f"{batch_ms:.1f}", "Peak MiB": peak_kib() >> 10}
        print(json.dumps(figures), flush=True)
        sys.exit()

    sources = json.dumps([str(folder / pattern.format(number)) for number in range(count)])
    settings = [f"data.train={sources}", f"data.tokenizer={folder}/shared", f"out={folder}/run-{pattern[:3]}-{count}"]
    with mock.patch.object(Trainer, "train_step", read_on):
        maskwork.train("t5-tiny", *settings, "data.seq_len=512", f"batch.global_size={_ROWS}", "monitoring.port=0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[2, 200])
    counts, rows = parser.parse_args().counts, []
    cases = [("prepared", "prepared-{}", count) for count in counts]
    cases += [(kind, "raw-{}.txt", counts[-1]) for kind in ("raw, of 150 kB each", "raw, started again")]
    with tempfile.TemporaryDirectory() as scratch:
        write_sources(Path(scratch), max(counts))
        for kind, pattern, count in cases:
            call = f"from benchmarks.sources import Path, measure; measure(Path({scratch!r}), {pattern!r}, {count})"
            ended = subprocess.run([sys.executable, "-c", call], capture_output=True, text=True)
            if ended.returncode:
                sys.exit(ended.stderr)
            rows.append({"Sources": f"{count} {kind}", **json.loads(ended.stdout.splitlines()[-1])})
    print_table(rows)


if __name__ == "__main__":
    main()
