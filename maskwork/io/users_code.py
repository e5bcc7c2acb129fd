"""Importing the families and objectives that a user names, which may lie in the working folder."""

import importlib
import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from maskwork.errors import UserError


class _WorkingFolder:
    """Finds in the working folder the modules that the user has named, and those that they import.

    On `sys.path`, the folder would also answer each library that looks for an optional package.
    """

    def __init__(self) -> None:
        self.users: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        frame = inspect.currentframe()
        while frame and (frame.f_globals is globals() or _package_of(frame) == "importlib"):
            frame = frame.f_back
        if path is not None or not (name in self.users or (frame and _package_of(frame) in self.users)):
            return None
        if spec := PathFinder.find_spec(name, [str(Path.cwd())]):
            self.users.add(name)
        return spec


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


_working_folder = _WorkingFolder()


def import_users_code(path: str, kind: str) -> Any:
    """The objective or family that the user named as `module:name`. Never pass a name that was read from a run."""
    module, _, name = path.partition(":")
    _working_folder.users.add(module.partition(".")[0])
    if _working_folder not in sys.meta_path:
        sys.meta_path.append(_working_folder)
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the {kind} {path}: {error}. Write it as package.module:name.") from error
    except SystemExit as error:
        raise UserError(f"Cannot import the {kind} {path}: its module calls sys.exit({error.code!r}).") from error
