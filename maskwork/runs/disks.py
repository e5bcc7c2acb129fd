"""Which ranks see the same run folder. With `checkpoint.remote`, each node may have its own."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from maskwork.distributed.collective import Collective
from maskwork.errors import UserError

Item = TypeVar("Item")


@dataclass(frozen=True)
class Disk:
    """This rank's run folder, as one of those that the job has."""

    ranks: Sequence[int]
    """All that see it, in order."""
    index: int
    """This rank's place among them."""
    shared: bool
    """Whether it is the job's only one."""

    @property
    def is_leader(self) -> bool:
        """Whether this is the rank that looks after the folder."""
        return self.index == 0

    def share(self, items: list[Item]) -> list[Item]:
        """This rank's share of work on the folder's files."""
        return items[self.index :: len(self.ranks)]


def find_disk(path: Path, collective: Collective, must_share: bool) -> Disk:
    """Rank 0 makes a file, and all ranks look for it. If some do not find it, each rank makes one."""
    prefix = collective.run_on_rank0(lambda: f".probe-{secrets.token_hex(8)}-")
    own = path / f"{prefix}{collective.rank}"

    def make() -> None:
        try:
            path.mkdir(parents=True, exist_ok=True)
            own.touch()
        except OSError as error:
            raise UserError(f"Cannot write to {path}: {error.strerror}.") from error

    def look() -> list[int]:
        # Listing the folder makes a network file system look again.
        names = (entry.name for entry in path.iterdir()) if path.is_dir() else ()
        ranks = sorted(int(name.removeprefix(prefix)) for name in names if name.startswith(prefix))
        if must_share and not ranks:
            raise UserError(
                f"Rank {collective.rank} does not see the same {path} as rank 0. All nodes must share `out`, unless "
                "checkpoint.remote names an object store."
            )
        return ranks

    try:
        collective.run_on_rank0(make)
        if not collective.any(not collective.run_on_all(look)):
            return Disk(range(collective.size), collective.rank, shared=True)
        collective.run_on_all(make)
        ranks = collective.run_on_all(look)
        return Disk(ranks, ranks.index(collective.rank), shared=False)
    finally:
        with suppress(OSError):
            own.unlink()
