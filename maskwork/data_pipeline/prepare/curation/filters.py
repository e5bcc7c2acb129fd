"""`--filter`: datatrove's filters, which a user's module sets up."""

import hashlib
import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress

from maskwork.data_pipeline.readers import Origin
from maskwork.errors import UserError, require
from maskwork.io.users_code import import_users_code


class Filters:
    """Those that some names stand for. Each is `module:NAME`, of a filter or a list of them."""

    def __init__(self, names: Sequence[str]) -> None:
        base = require("datatrove.pipeline.filters.base_filter", extra="datatrove", purpose="--filter")
        self._document, self._result = base.Document, base.get_filter_result
        self._filters, digest = [], hashlib.sha256()
        for name in names:
            found = import_users_code(name, "filter")
            listed = list(found) if isinstance(found, list | tuple) else [found]
            if not all(isinstance(each, base.BaseFilter) for each in listed):
                raise UserError(f"--filter {name} must be one of datatrove's filters, set up, or a list of them.")
            self._filters += listed
            with suppress(OSError, TypeError):
                digest.update(inspect.getsource(sys.modules[name.partition(":")[0]]).encode())
        self.description = f"{list(names)} {digest.hexdigest()}"
        """It changes with their modules."""

    def apply(self, text: str, origin: Origin) -> tuple[str | None, str]:
        """Why the document is dropped, or None; and its text, which a filter may have changed."""
        document = self._document(text, origin.id, metadata={"file_path": origin.file})
        for each in self._filters:
            try:
                is_kept, reason = self._result(each.filter_batch([document])[0])
            except Exception as error:
                raise UserError(f"{type(each).__name__} failed on {origin.file}, {origin.id}: {error!r}") from error
            if not (is_kept and document.text):
                return str(reason or type(each).__name__), text
        return None, document.text
