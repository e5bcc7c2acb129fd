"""`data prepare` beside bare tokenizers, its growth with the text, and a resume deep in a huge corpus."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import made_up_text, print_table
from maskwork.config import read_settings
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.ranges import cut_at
from maskwork.data_pipeline.split import stored_split
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer
from maskwork.data_pipeline.tokenizer.training import train_tokenizer
from maskwork.io.object_store import ObjectStore
from tests.recipes import prepared as prepared_inputs

BARE = """
import itertools, json, sys
from tokenizers import Tokenizer

tokenizer, file = Tokenizer.from_file(sys.argv[1]), open(sys.argv[2], errors="replace")
records = (json.loads(line)["text"] for line in file)
texts = records if file.name.endswith(".jsonl") else iter(lambda: file.read(8192), "")
while batch := list(itertools.islice(texts, 1000)):
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(batch, add_special_tokens=False)]
"""


def cpu_seconds(*arguments: object) -> float:
    """Of a whole Python process."""
    before = sum(os.times()[2:4])
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return sum(os.times()[2:4]) - before


def beside_bare(file: Path, tokenizer: str) -> dict[str, object]:
    """The command, and a script that only tokenises the file."""
    with tempfile.TemporaryDirectory() as out:
        ours = cpu_seconds("-m", "maskwork", "data", "prepare", file, "--out", out, "--tokenizer", tokenizer)
        bare = cpu_seconds("-c", BARE, Path(out, "tokenizer.json"), file)
    figures = {"MB": file.stat().st_size / 1e6, "CPU seconds": ours, "Bare": bare, "Ratio": ours / bare}
    return {"File": file.name} | {name: f"{value:.2f}" for name, value in figures.items()}


def prepare(folder: Path, text: str, megabytes: int) -> tuple[float, float]:
    """Seconds and peak MiB of the whole command, on one file that is one document."""
    with (folder / "text.txt").open("w") as file:
        file.writelines([text] * (megabytes * 10**6 // len(text)))
    started = time.perf_counter()
    output = subprocess.check_output(
        [
            sys.executable,
            "-m",
            "benchmarks.peak",
            "data",
            "prepare",
            folder / "text.txt",
            "--out",
            folder / str(megabytes),
            "--tokenizer",
            folder,
        ]
    )
    return time.perf_counter() - started, int(output.split()[-1]) / 1024


def peak_on_lines(folder: Path, lines: int) -> float:
    """Peak MiB of the whole command, which trains its tokenizer. Each line is a short document with a new word."""
    with (folder / "lines.txt").open("w") as file:
        file.writelines(f"Line {number}.\n" for number in range(lines))
    command = ["data", "prepare", folder / "lines.txt", "--documents", "line", "--out", folder / f"{lines}-lines"]
    return int(subprocess.check_output([sys.executable, "-m", "benchmarks.peak", *command]).split()[-1]) / 1024


def bare_seconds_per_megabyte(folder: Path, text: str) -> float:
    tokenizer = load_tokenizer(folder)
    batch = [text[start : start + 8192] for start in range(0, len(text), 8192)]
    started = time.perf_counter()
    for _ in range(3):
        tokenizer.encode_batch_fast(batch)
    return (time.perf_counter() - started) / (3 * len(text) / 1e6)


def resume_seconds(prepared: Path, rows: int = 1024) -> tuple[float, int]:
    """From opening a manifest of a trillion tokens to one rank's rows of step 1,000,001.

    Its shards are all one file, and it has as many spans as any corpus can.
    """
    manifest = json.loads((prepared / "manifest.json").read_text())
    shard = manifest["shards"][0]
    count = -(-(10**12) // shard["tokens"])
    tokens = count * shard["tokens"]
    split = replace(stored_split(Corpus(prepared)), spans=cut_at(np.linspace(0, tokens, 1 << 17, dtype=np.int64)))
    huge = {"shards": [shard] * count, "tokens": tokens, "split_sha256": split.save(ObjectStore(str(prepared)))}
    (prepared / "manifest.json").write_text(json.dumps(manifest | huge))
    started = time.perf_counter()
    _, inputs = prepared_inputs(
        read_settings("gpt-mini", [f"data.train={prepared}", "out=unused", f"batch.global_size={rows}"])
    )
    next(inputs.loaders.train.batches(range(128), 10**6, np.array([[0, 0, 512 * 10**6]] * 128)))
    return time.perf_counter() - started, count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[50, 500], help="megabytes")
    parser.add_argument("--lines", nargs="+", type=int, default=[20_000, 200_000, 2_000_000])
    parser.add_argument("--files", nargs="+", type=Path, help="only compare CPU times, on these .txt or .jsonl files")
    parser.add_argument("--tokenizer", default="gpt2", help="for --files")
    options = parser.parse_args()
    if options.files:
        print_table([beside_bare(file, options.tokenizer) for file in options.files])
        return
    sizes = options.sizes
    text = made_up_text(10_100_000)[: 10**7]
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), []
        train_tokenizer([text[start : start + 10**5] for start in range(0, len(text), 10**5)], 32000).save(
            str(folder / "tokenizer.json")
        )
        for size in sizes:
            bare = bare_seconds_per_megabyte(folder, text)
            seconds, peak = prepare(folder, text, size)
            rows.append(
                {
                    "Text, MB": size,
                    "Seconds": f"{seconds:.1f}",
                    "MB a second": f"{size / seconds:.1f}",
                    "Of bare tokenizers": f"{bare * size / seconds:.0%}",
                    "Peak MiB": f"{peak:.0f}",
                }
            )
        print_table(rows)
        print_table([{"Lines": f"{n:,}", "Peak MiB": f"{peak_on_lines(folder, n):.0f}"} for n in options.lines])
        seconds, shards = resume_seconds(folder / str(sizes[-1]))
        print(f"\nResuming at step 1,000,000 of a trillion tokens in {shards:,} shards: {seconds:.1f} s")


if __name__ == "__main__":
    main()
