"""`python -m tests.simulated_cuda ARGUMENTS` is `maskwork ARGUMENTS` on the simulated device.

The variable SIMULATED_GPU may hold the fields of `SimulatedGpu`, as JSON. `--ranks` and torchrun both work.
"""

import json
import os
import subprocess
import sys

from maskwork.launcher.cli import main
from tests.simulated_cuda import SimulatedGpu


def simulate_the_children_too(gpu):
    """`--ranks` starts `python -m maskwork`, which would train on the CPU."""
    start = subprocess.Popen.__init__

    def start_simulated(process, args, *rest, **options):
        if isinstance(args, list | tuple) and tuple(args[:3]) == (sys.executable, "-m", "maskwork"):
            args = [sys.executable, "-m", "tests.simulated_cuda", *args[3:]]
            gpu.reports = None  # This process only supervises, and would write over the first rank's report.
        start(process, args, *rest, **options)

    subprocess.Popen.__init__ = start_simulated


if __name__ == "__main__":
    simulated_gpu = SimulatedGpu(**json.loads(os.environ.get("SIMULATED_GPU", "{}")))
    simulate_the_children_too(simulated_gpu)
    simulated_gpu.run(main)
