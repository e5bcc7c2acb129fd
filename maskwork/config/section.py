"""The base of every group of settings, and the wording of what is wrong with one."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from maskwork.errors import UserError, did_you_mean

Name = Annotated[str, Field(coerce_numbers_to_str=True)]
"""The name of a column or a class, which may be a number."""


class Section(BaseModel):
    """Typed, frozen settings. A field's docstring is its entry in the manual."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    def changed(self, **values: Any) -> Self:
        """A copy with other values, which are not validated. A dictionary changes only the keys that it names."""
        if unknown := sorted(values.keys() - dict(self).keys()):
            raise TypeError(f"{type(self).__name__} has no key {', '.join(unknown)}.")
        return self.model_copy(
            update={
                key: getattr(self, key).changed(**value) if isinstance(value, dict) else value
                for key, value in values.items()
            }
        )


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
    return f"{key}: {problem['msg'][0].lower()}{problem['msg'][1:]}, not {problem['input']!r:.80}."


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
