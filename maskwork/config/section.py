"""The base of every group of settings, the properties of a key, and the wording of what is wrong with one."""

from collections.abc import Iterable, Mapping
from enum import Flag, auto
from types import NoneType
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from maskwork.config.urls import redact_url
from maskwork.config.values import parse_count
from maskwork.errors import UserError, did_you_mean

Name = Annotated[str, Field(coerce_numbers_to_str=True)]
"""The name of a column or a class, which may be a number."""


class Key(Flag):
    """The properties of a key, declared on its field: `lr: Annotated[float, Key.PHASE]`.

    A key without any decides the run's numbers and holds for the whole run, so a resume refuses another value of it.
    The first three also hold for all the keys within a section that has them.
    """

    PHASE = auto()
    """A phase can change it, and so can `--amend`."""
    FREE = auto()
    """A resume may give another value without `--amend`. If a phase can change it too, that is recorded as one."""
    JOB = auto()
    """It says where or for how long one job runs. It is free, and the next job does not inherit it."""
    TO_BEGIN = auto()
    """It names what a run reads only to begin, and which may be gone by the time it resumes."""
    TEXT = auto()
    """It stays text where YAML would read a number or a date, and so do the items of a list."""
    READS = auto()
    """It is text: a path, a URL or a name to read. `~` and variables in it are replaced."""
    WRITES = auto()
    """The same for a local path to write."""
    STORE = auto()
    """It is the URL of an object store."""


class Section(BaseModel):
    """Typed, frozen settings. A field's docstring is its entry in the manual."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: object, info: ValidationInfo) -> object:
        """Any whole number may be written as a count such as 10k, and a section may be left empty."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if value is None and isinstance(annotation, type) and issubclass(annotation, Section):
            return {}
        kinds = _kinds(annotation)
        if kinds and all(issubclass(kind, int | float) and kind is not bool for kind in kinds):
            return _numbers(value, whole=kinds == {int})
        return value

    def changed(self, **values: Any) -> Self:
        """A copy with other values, which are not validated. A dictionary changes only the keys that it names."""
        if unknown := sorted(values.keys() - vars(self).keys() - (self.model_extra or {}).keys()):
            raise TypeError(f"{type(self).__name__} has no key {', '.join(unknown)}.")
        return self.model_copy(
            update={
                key: getattr(self, key).changed(**value) if isinstance(value, dict) else value
                for key, value in values.items()
            }
        )


def properties_in(section: type[Section], names: Iterable[str]) -> Key:
    """Those of the key with this path. One that no field declares has only those of the sections around it."""
    found, sections = Key(0), [section]
    for name in names:
        found &= Key.PHASE | Key.FREE | Key.JOB
        field = sections[0].model_fields.get(name) if sections else None
        for each in field.metadata if field else ():
            found |= each if isinstance(each, Key) else Key(0)
        sections = [kind for kind in _kinds(field and field.annotation) if issubclass(kind, Section)]
    return found


def _kinds(annotation: Any) -> set[type]:
    """The types of the single values that a field can hold, None aside."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return set(map(type, arguments))
    if get_origin(annotation) is Annotated:
        return _kinds(arguments[0])
    if arguments:
        return set().union(*map(_kinds, arguments))
    return {annotation} - {NoneType} if isinstance(annotation, type) else set()


def _numbers(value: object, whole: bool) -> object:
    if isinstance(value, list | tuple):
        return [_numbers(item, whole) for item in value]
    if isinstance(value, bool):
        raise ValueError(f"This is a number, not {str(value).lower()}.")
    return parse_count(value) if whole and isinstance(value, str) else value


SectionType = TypeVar("SectionType", bound=Section)


def validate(section: type[SectionType], values: Mapping[str, Any], prefix: str = "") -> SectionType:
    """Build a section, or name every bad key. `prefix` is the section's own dotted key."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problems = (_describe(section, problem, prefix) for problem in error.errors())
        raise UserError("\n".join(dict.fromkeys(problems))) from None


def _describe(section: type[Section], problem: ErrorDetails, prefix: str) -> str:
    path = [str(part) for part in problem["loc"]]
    key = ".".join([prefix, *path] if prefix else path)
    if problem["type"] == "extra_forbidden":
        return f"Unknown key '{key}'. {_suggest_key(section, path, prefix)}"
    if problem["type"] == "missing":
        return f"'{key}' is required. Add {key}=... to the command, or set it in the configuration file."
    if problem["type"] == "value_error":
        message = problem["msg"].removeprefix("Value error, ")
        return f"{key}: {message}" if key else message
    return f"{key}: {problem['msg'][0].lower()}{problem['msg'][1:]}, not {redact_url(repr(problem['input'])):.80}."


def _suggest_key(section: type[Section], path: list[str], prefix: str) -> str:
    lead = f"{prefix}." if prefix else ""
    known = _dotted_keys(section)
    *parents, name = (part for part in path if not part.isdigit())
    siblings = [key[-1] for key in known if key[:-1] == parents]
    elsewhere = [key for key in known if key[-1] == name]
    if len(elsewhere) == 1:
        return f"Did you mean '{lead}{'.'.join(elsewhere[0])}'?"
    return did_you_mean(name, siblings, prefix=lead + "".join(f"{part}." for part in parents))


def _dotted_keys(annotation: Any) -> list[list[str]]:
    if not (isinstance(annotation, type) and issubclass(annotation, Section)):
        return [key for argument in get_args(annotation) for key in _dotted_keys(argument)]
    return [
        [name, *rest]
        for name, field in annotation.model_fields.items()
        for rest in [[], *_dotted_keys(field.annotation)]
    ]
