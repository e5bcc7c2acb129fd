"""The labels of a classification file: which are classes, which mean "no label", and which cannot be classes."""

import re
import unicodedata
from collections.abc import Sequence

from maskwork.data_pipeline.readers import Record
from maskwork.data_pipeline.readers.record import Missing, is_null
from maskwork.errors import UserError

NO_VALUE = frozenset({"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
_NO_LABEL = NO_VALUE | {"-1"}
_SCORE = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+|inf)")
_WRITTEN_LIST = re.compile(r"\[.*\S[, ].*\]")
_TAGS = re.compile(r"(o|[bies]-\S+)( (o|[bies]-\S+))+")

_ONE_CLASS = (
    "classify gives a text one class. For several labels a text, or a tag a word, "
    "run `maskwork export` and fine-tune the export with transformers."
)
_OR_NAME_THEM = "If these are classes, list them with model.labels=[...]."


def plain_label(label: str) -> str:
    """The form in which labels are compared: "Yes" is "yes", and "1.0" is "1"."""
    label = unicodedata.normalize("NFKC", label).strip().casefold()
    if re.fullmatch(r"-?\d(\.\d+)?e\+\d\d", label):  # as NumPy and spreadsheets write numbers
        label = str(float(label))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)


def label_of(record: Record, field: str) -> str:
    """A record's label as the file spells it, or "" for a null."""
    if "{" in field:
        return record.text(field).strip()
    values = record.items(field)
    if len(values) != 1:
        raise record.bad(f"its '{field}' is a list of {len(values)}, but {_ONE_CLASS}")
    if isinstance(values[0], Missing):  # Such as NA, which `model.labels` can make a class.
        return str(values[0])
    return "" if is_null(values[0]) else record.as_text(values[0], field).strip()


def unlabelled_values(labels: set[str], given: Sequence[str], stored: Sequence[str], path: str) -> set[str]:
    """Which of a file's plain labels mean "no label". A class that the user gave, or that the model has, never does."""
    unlabelled = (labels & _NO_LABEL) - set(map(plain_label, given or stored))
    others = labels - unlabelled
    if given:
        return unlabelled
    if "-1" in unlabelled and others == {"0", "1"}:
        raise UserError(
            f"{path} has the labels -1, 0 and 1. If -1 is a class, give model.labels=[-1,0,1]. "
            "If it marks examples without a label, give model.labels=[0,1]."
        )
    if others == {"1"} or any(re.fullmatch(r"[-+]\d+", label) for label in others):
        unlabelled.discard("-1")
    if "+" in others:
        unlabelled.discard("-")
    return unlabelled


def check_classes(labels: Sequence[str], texts: Sequence[str], places: Sequence[str]) -> None:
    """Refuse plain labels that are scores, or lists or tag sequences written as one string."""
    distinct = set(labels)
    a_tag_a_word = all(len(label.split()) == len(text.split()) for label, text in zip(labels, texts, strict=True))
    for label, place in zip(labels, places, strict=True):
        parts = set(re.split(r"\s*[,;|]\s*", label))
        is_list = _WRITTEN_LIST.fullmatch(label) or (len(parts) > 1 and parts <= distinct)
        if is_list or _TAGS.fullmatch(label) or (a_tag_a_word and len(label.split()) > 2):
            raise UserError(f"{place}: the label {label!r:.80} is a list, but {_ONE_CLASS} {_OR_NAME_THEM}")
        if _SCORE.fullmatch(label):
            raise UserError(
                f"{place}: the label {label} is a score, but classify learns classes. "
                f"Use the task `regress`, as in `maskwork finetune regress`. {_OR_NAME_THEM}"
            )
