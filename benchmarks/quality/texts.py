"""The study's text: novels to train on, passages of others to search on, and passages of a third set to score."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.quality.study import Study
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.readers import find_inputs, read_lines

_HELD_OUT = {"search": slice(4, None, 10), "test": slice(9, None, 10)}
"""Of the books in the order of their names. Rates and recipes are chosen on the first set alone."""
_PASSAGE = 5000
"""Characters."""


def prepare(study: Study) -> dict[str, list[str]]:
    """Write `train.jsonl`, its prepared `corpus`, `search.jsonl` and `test.jsonl`. Returns the held-out books."""
    books = sorted((study.data / "novels").glob("*.txt*"))
    held_out = {name: books[chosen] for name, chosen in _HELD_OUT.items()}
    if not all(held_out.values()):
        raise SystemExit(f"{study.data / 'novels'} must hold at least ten books, one in each .txt file.")
    for name, chosen in held_out.items():
        passages = (passage for book in chosen for passage in _passages(book, study.sizes.passages))
        write_documents(study.folder / f"{name}.jsonl", passages)
    others = [book for book in books if not any(book in chosen for chosen in held_out.values())]
    write_documents(train := study.folder / "train.jsonl", map(_unwrapped, others[: study.sizes.books]))
    Preparation(find_inputs([train]), study.folder / "corpus", vocab_size=study.sizes.scale.vocabulary).run()
    return {name: [book.name.partition(".")[0] for book in chosen] for name, chosen in held_out.items()}


def write_documents(path: Path, texts: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def _passages(book: Path, count: int) -> Iterator[str]:
    """Evenly spaced, and each from the start of a word."""
    text = _unwrapped(book)
    for number in range(1, count + 1):
        start = text.index(" ", len(text) * number // (count + 1)) + 1
        yield text[start : start + _PASSAGE].rpartition(" ")[0]


def _unwrapped(book: Path) -> str:
    """A paragraph on each line, so that no model spends itself on where the lines were broken."""
    paragraphs = re.split(r"\n\s*\n", "\n".join(line.values for line in read_lines(book)))
    return "\n".join(" ".join(words) for words in map(str.split, paragraphs) if words)
