"""Questions on passages: SQuAD's layout, its looser cousins, and flat tables."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from maskwork.data_pipeline.readers import ReadOptions, Record, read_lines, read_records
from maskwork.errors import UserError

logger = logging.getLogger(__name__)

_NO_OFFSET = ("", "-1", "-1.0", "none", "null", "nan")


class Answer(NamedTuple):
    text: str
    start: int


@dataclass(frozen=True)
class Question:
    id: str
    title: str
    context: str
    text: str
    answers: tuple[Answer, ...]
    """Empty if the passage does not answer it."""


def read_questions(path: str, options: ReadOptions) -> list[Question]:
    questions, moved = list[Question](), 0
    for record in read_records(path, options, ("question", "context")):
        for title, context, entry in _entries(record):
            text = entry.text("question")
            given = _given_answers(entry)
            name = entry.text("id") if entry.first_of(["id"]) else str(len(questions) + 1)
            answers = tuple(_locate(answer, _offset(start) or 0, context, entry, name) for answer, start in given)
            moved += any(
                start.lower() not in _NO_OFFSET and _offset(start) != answer.start
                for answer, (_, start) in zip(answers, given, strict=True)
            )
            questions.append(Question(name, title, context, text, answers))
    if moved:
        logger.warning(
            "%s: %d answers are not at their answer_start; using the nearest place that has their text.", path, moved
        )
    return questions


def _entries(record: Record) -> Iterator[tuple[str, str, Record]]:
    def inner(parent: Record, name: str) -> list[Record]:
        if not parent.first_of([name]):
            return [parent]
        return [Record(item, record.file, record.line) for item in parent.items(name)]

    for paragraph in inner(record, "paragraphs"):
        context = paragraph.text(paragraph.first_of(("context", "passage", "paragraph")) or "context")
        for entry in inner(paragraph, "qas"):
            yield record.text("title") if record.first_of(["title"]) else "", context, entry


def _given_answers(entry: Record) -> list[tuple[str, str]]:
    """Each answer, with its offset as it is written."""
    if entry.first_of(["is_impossible"]) and entry.text("is_impossible").lower() in ("true", "1"):
        return []
    name = entry.first_of(("answers", "answer", "answer_text")) or "answers"
    if entry.all(name) in ([[]], [None]):
        return []
    nested = entry.first_of([f"{name}.text"])
    texts = entry.texts(nested or name)
    starts_at = entry.first_of([f"{name}.answer_start", "answer_start"])
    starts = [str(start).strip() for start in entry.items(starts_at)] if starts_at else []
    return [(text, start) for text, start in zip(texts, starts + [""] * len(texts), strict=False) if text.strip()]


def _offset(written: str) -> int | None:
    # pandas writes a column of integers as floats once one is missing.
    number = re.fullmatch(r"(\d+)(\.0*)?", written)
    return int(number[1]) if number else None


def _locate(text: str, start: int, context: str, entry: Record, name: str) -> Answer:
    for wanted in (text, text.strip()):
        before, after = context.rfind(wanted, 0, start + len(wanted)), context.find(wanted, start)
        if places := [place for place in (before, after) if place >= 0]:
            return Answer(wanted, min(places, key=lambda place: abs(place - start)))
    raise Record(None, entry.file, _line_of(entry)).bad(
        f"the answer {text!r:.100} to question {name} is not in its passage."
    )


def _line_of(entry: Record) -> int:
    """A record's line is where its outermost value starts, which in SQuAD's layout is the file's first."""
    spellings = {json.dumps(entry.text("question"), ensure_ascii=escaped) for escaped in (False, True)}
    with suppress(UserError):
        for line in read_lines(entry.file) if ".json" in entry.file else ():
            if line.line >= entry.line and any(spelling in line.values for spelling in spellings):
                return line.line
    return entry.line


def in_squad_layout(questions: Sequence[Question]) -> dict[str, Any]:
    def entry(question: Question) -> dict[str, Any]:
        answers = [{"text": answer.text, "answer_start": answer.start} for answer in question.answers]
        return {"id": question.id, "question": question.text, "answers": answers} | (
            {} if answerable else {"is_impossible": not answers}
        )

    answerable = all(question.answers for question in questions)
    articles = [
        {
            "title": title,
            "paragraphs": [
                {"context": context, "qas": list(map(entry, same))}
                for context, same in groupby(article, lambda q: q.context)
            ],
        }
        for title, article in groupby(questions, lambda question: question.title)
    ]
    return {"version": "1.1" if answerable else "v2.0", "data": articles}
