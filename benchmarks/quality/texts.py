"""The study's text: novels to train on, and passages from other novels to score."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks.quality.plan import Study
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.readers import find_inputs, read_lines

VOCABULARY = 4096
_HELD_OUT = slice(4, None, 10)
"""Of the books in the order of their names."""
_PASSAGE = 5000
"""Characters."""


def prepare(study: Study) -> list[str]:
    """Write `train.jsonl`, its prepared `corpus` and `held-out.jsonl`. Returns the names of the held-out books."""
    books = sorted((study.data / "novels").glob("*.txt*"))
    if not (held_out := books[_HELD_OUT]):
        raise SystemExit(f"{study.data / 'novels'} must hold at least five books, one in each .txt file.")
    passages = []
    for text in map(_unwrapped, held_out):
        count = study.sizes.passages
        starts = (text.find("\n", len(text) * number // (count + 1)) + 1 for number in range(1, count + 1))
        passages += [text[start : start + _PASSAGE].rpartition(" ")[0] for start in starts]
    write_documents(study.folder / "held-out.jsonl", passages)
    others = [book for book in books if book not in held_out][: study.sizes.books]
    write_documents(study.folder / "train.jsonl", map(_unwrapped, others))
    Preparation(find_inputs([study.folder / "train.jsonl"]), study.folder / "corpus", vocab_size=VOCABULARY).run()
    return [book.name.partition(".")[0] for book in held_out]


def write_documents(path: Path, texts: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def _unwrapped(book: Path) -> str:
    """A paragraph on each line, so that no model spends itself on where the lines were broken."""
    paragraphs = re.split(r"\n\s*\n", "\n".join(line.values for line in read_lines(book)))
    return "\n".join(" ".join(words) for words in map(str.split, paragraphs) if words)
