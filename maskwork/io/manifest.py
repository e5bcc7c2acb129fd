"""The JSON files that describe shards and checkpoints: typed, and versioned."""

import json
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from maskwork.errors import UserError

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class VersionedModel(BaseModel):
    """The base of every stored JSON file's type."""

    model_config = ConfigDict(defer_build=True)


class NewerFormat(UserError):
    """A file that a later release wrote. Unlike a damaged one, it must not be passed over or deleted."""


Model = TypeVar("Model", bound=VersionedModel)


def parse(
    model: type[Model],
    data: bytes,
    origin: str,
    newest: int | None = None,
    prepare: Callable[[Any], Any] = lambda values: values,
) -> Model:
    """Check a JSON file against its type. `origin` names it in messages; `newest` is the last known format version.

    `prepare` may check or change the values first.
    """
    try:
        values = json.loads(data)
        if newest is not None and (version := values["format_version"]) > newest:
            raise NewerFormat(f"{origin} has format {version}; this maskwork reads up to {newest}. Upgrade it.")
        return model.model_validate(prepare(values))
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{origin} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    except KeyError as error:
        raise UserError(f"{origin} is damaged, or is not maskwork's: it has no {error}.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{origin} is damaged: {error}.") from None
