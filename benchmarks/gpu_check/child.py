"""What a check's process does around its work. As a module, this is `maskwork` with that added."""

import os
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

TURN = "GPU_CHECK_TURN"
"""This variable names a file. The process makes it once it is ready, and has the GPU to itself once it is gone."""
HOST_ID = "NCCL_HOSTID"
"""NCCL refuses two ranks on one GPU of one host. Ranks with ids of their own pass for hosts, and talk over loopback."""


def wait_for_turn() -> None:
    if name := os.environ.pop(TURN, None):
        parent = os.getppid()
        (ready := Path(name)).touch()
        while ready.exists():
            if os.getppid() != parent:
                raise SystemExit("The check has ended.")
            time.sleep(0.05)


def main() -> None:
    import maskwork.api  # noqa: F401  # The imports are most of a start, and need no GPU.
    from maskwork.launcher import cli

    wait_for_turn()
    shares_gpu = HOST_ID in os.environ
    with mock.patch("maskwork.distributed.context.check_one_rank_per_gpu") if shares_gpu else nullcontext():
        cli.main()


if __name__ == "__main__":
    main()
