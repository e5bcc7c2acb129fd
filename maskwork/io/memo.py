"""Results that take seconds to work out, kept in the user's cache for later processes."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress

from maskwork.io.files import user_cache, write_atomically

_KEPT = 8


def remembered(kind: str, inputs: Iterable[bytes], work: Callable[[], str]) -> str:
    """What `work` returns. It must follow from `inputs` alone. Of each kind, the few that were used last are kept."""
    folder = user_cache(kind)
    entry = folder / hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in inputs)).hexdigest()
    with suppress(OSError):
        result = entry.read_text("utf-8")
        os.utime(entry)
        return result
    result = work()
    with suppress(OSError):  # The cache may be read-only, and another process may be tidying it.
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, result, secrets.token_hex(6))  # Containers share process ids.
        for old in sorted(folder.glob("[!.]*"), key=lambda each: each.stat().st_mtime)[:-_KEPT]:
            old.unlink()
    return result
