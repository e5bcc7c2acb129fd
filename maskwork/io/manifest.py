"""The JSON files that describe shards and checkpoints: typed, and versioned."""

import json
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from maskwork.errors import UserError

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class VersionedModel(BaseModel):
    model_config = ConfigDict(defer_build=True)


class NewerFormat(UserError):
    """Not damage: a later maskwork wrote it."""


Kind = TypeVar("Kind", bound=VersionedModel)


def parse(kind: type[Kind], data: bytes, origin: str, newest: int | None = None) -> Kind:
    try:
        values = json.loads(data)
        if newest is not None and (version := values["format_version"]) > newest:
            raise NewerFormat(f"{origin} has format {version}; this maskwork reads up to {newest}. Upgrade it.")
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{origin} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    except KeyError as error:
        raise UserError(f"{origin} is damaged, or is not maskwork's: it has no {error}.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{origin} is damaged: {error}.") from None
