"""The measured memory of a rank's experts, by `parallel.expert`: `python -m benchmarks.ranks.expert_memory`.

It is the fullest rank's peak, less that of the same run with experts of almost no size.
"""

import argparse
import shutil
import tempfile

from benchmarks.common import print_table
from benchmarks.memory import QUIET, peak_mib

LAYERS, EXPERTS = 4, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256, help="An expert's inner size is four times this.")
    parser.add_argument("--ranks", type=int, default=4, help="The most, a power of two up to 16.")
    arguments = parser.parse_args()
    width, most = arguments.width, arguments.ranks
    model = (f"model.width={width}", f"model.layers={LAYERS}", f"model.experts={EXPERTS}")
    data = ("data.train=builtin:python-reference", "data.seq_len=16", f"batch.global_size={most}", "batch.micro_size=1")
    with tempfile.TemporaryDirectory() as scratch:

        def peak(ranks: int, expert: int, inner: int) -> float:
            settings = (f"out={scratch}/run", f"model.expert_ffn={inner}", f"parallel.expert={expert}")
            found = peak_mib(ranks, "llama-tiny", *model, *data, *settings, *QUIET)
            shutil.rmtree(f"{scratch}/run")
            return found

        sizes, bare = [1 << power for power in range(most.bit_length())], peak(2, 2, 16)
        layouts = [(size, size) for size in sizes] + [(most, 1)]
        print(f"The experts have {LAYERS * EXPERTS * 3 * 4 * width * width / 1e6:.0f}M parameters.")
        print_table(
            [
                {
                    "Ranks": str(ranks),
                    "parallel.expert": str(expert),
                    "MiB": f"{peak(ranks, expert, 4 * width) - bare:.0f}",
                }
                for ranks, expert in layouts
            ]
        )


if __name__ == "__main__":
    main()
