"""Questions on passages: SQuAD's layout, its looser cousins, and flat tables."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from maskwork.data_pipeline.readers import ReadOptions, Record, read_records
from maskwork.data_pipeline.readers.record import is_null
from maskwork.errors import UserError

logger = logging.getLogger(__name__)

_NO_OFFSET = ("", "-1", "-1.0", "na", "none", "null", "nan")


class Answer(NamedTuple):
    text: str
    start: int
    """-1 if the passage does not have the text. Such answers come last."""


@dataclass(frozen=True)
class Question:
    id: str
    title: str
    context: str
    text: str
    answers: tuple[Answer, ...]
    """Empty if the passage does not answer it."""


def read_questions(path: str, options: ReadOptions, with_answers: bool = True) -> list[Question]:
    """A file's questions. The log counts those that are empty, and the answers that are not where the file says."""
    questions, absent, moved, empty = list[Question](), list[str](), 0, 0
    entries = (each for record in read_records(path, options, ("question", "context")) for each in _entries(record))
    for number, (title, context, entry) in enumerate(entries, start=1):
        if number == 1 and with_answers:
            logger.info("%s: the answers are in '%s'.", path, _answers_field(entry))
        name, asked, answers = entry.text("id") if entry.first_of(["id"]) else str(number), entry.text("question"), []
        if not (asked.strip() and context.strip()):
            empty += 1
            continue
        for text, start in _given_answers(entry) if with_answers else ():
            answers.append(answer := _locate(text, _offset(start) or 0, context))
            if answer.start < 0:
                absent.append(f"{entry.place}: the answer {text!r:.100} to question {name} is not in its passage")
            else:
                moved += start.lower() not in _NO_OFFSET and _offset(start) != answer.start
        answers.sort(key=lambda answer: answer.start < 0)
        questions.append(Question(name, title, context, asked, tuple(answers)))
    if absent and len(absent) == sum(len(question.answers) for question in questions):
        raise UserError(f"{absent[0]}, and neither is any other answer. Answers must be copied from their passages.")
    if absent:
        logger.warning("%s. There are %d such answers. They count in scores, not in training.", absent[0], len(absent))
    if moved:
        logger.warning(
            "%s: %d answers are not at their answer_start; using the nearest place that has their text.", path, moved
        )
    if empty:
        logger.warning("%s: leaving out %d examples, whose question or passage is empty.", path, empty)
    if with_answers:
        unanswered = sum(not question.answers for question in questions)
        logger.info("%s: %d questions, of which %d have no answer.", path, len(questions), unanswered)
    return questions


def _entries(record: Record) -> Iterator[tuple[str, str, Record]]:
    def inner(parent: Record, name: str) -> list[Record]:
        if not parent.first_of([name]):
            return [parent]
        return [record._replace(values=item) for item in parent.items(name)]

    for paragraph in inner(record, "paragraphs"):
        context = paragraph.text(paragraph.first_of(("context", "passage", "paragraph")) or "context")
        for entry in inner(paragraph, "qas"):
            yield record.text("title") if record.first_of(["title"]) else "", context, entry


def _answers_field(entry: Record) -> str:
    return entry.first_of(("answers", "answer", "answer_text")) or "answers"


def _given_answers(entry: Record) -> list[tuple[str, str]]:
    """Each answer, with its offset as it is written."""
    if entry.first_of(["is_impossible"]) and entry.text("is_impossible").lower() in ("true", "1"):
        return []
    name = _answers_field(entry)
    if all(map(is_null, entry.items(name))):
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


def _locate(text: str, start: int, context: str) -> Answer:
    """The place of the answer's text that is nearest to `start`."""
    for wanted in (text, text.strip()):
        before, after = context.rfind(wanted, 0, start + len(wanted)), context.find(wanted, start)
        if places := [place for place in (before, after) if place >= 0]:
            return Answer(wanted, min(places, key=lambda place: abs(place - start)))
    return Answer(text, -1)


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
