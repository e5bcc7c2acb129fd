"""The rehearsal's processes, which run on the tests' simulated GPU.

They are forked from a server that has done the imports, which would otherwise take most of the rehearsal's time.
"""

import json
import multiprocessing
import os
import runpy
import sys
import threading
from pathlib import Path

SIMULATED_GPU = {"count": 2}

# Starting a process polls all others, and multiprocessing cannot poll one from two threads at once.
_polling = threading.Lock()


class SimulatedChild:
    """`python -m module arguments` on the simulated GPU, with those methods of `subprocess.Popen` that we use."""

    def __init__(self, module: str, arguments: list[str], environment: dict[str, str], log: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.preload"])
        self._process = context.Process(target=_run, args=(module, arguments, environment, log))
        with _polling:
            self._process.start()
        self.pid = self._process.pid

    def poll(self) -> int | None:
        with _polling:
            return self._process.exitcode

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        with _polling:
            self._process.join()


def _run(module: str, arguments: list[str], environment: dict[str, str], log: Path) -> None:
    import torch

    from tests.simulated_cuda import SimulatedGpu

    torch.set_num_threads(1)
    if module.endswith("time_inference"):
        # `from_pretrained` needs the meta device's context, which must list the factories before they are wrapped.
        with torch.device("meta"):
            torch.tensor([])
    # Inference cannot be told to take the reference ops, and in Triton's interpreter it would take minutes.
    gpu = SIMULATED_GPU | {"triton": not module.endswith("time_inference")}
    os.environ.update(environment, SIMULATED_GPU=json.dumps(gpu))
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = [module, *arguments]
    if module == "maskwork":  # This entry also puts the ranks of `--ranks` on the simulated GPU.
        runpy.run_module("tests.simulated_cuda", run_name="__main__")
    else:
        SimulatedGpu(**gpu).run(lambda: runpy.run_module(module, run_name="__main__"))
