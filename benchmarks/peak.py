"""`maskwork ...`, and then its peak resident memory."""

import re
from pathlib import Path

from maskwork.launcher.cli import main


def peak_kib() -> int:
    """getrusage would start from the parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    try:
        main()
    finally:
        print(f"peak KiB {peak_kib()}\n", end="", flush=True)
