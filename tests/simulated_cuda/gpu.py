"""The description of a simulated GPU, and the way to run a program on it."""

import importlib
import json
import os
import pkgutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

FAULTY = 70
"""The exit status of a program in which the device found a fault."""

TRAINING_SECTIONS = {
    "step": "maskwork.training.trainer.Trainer.train_step",
    "forward": "maskwork.engine.engine.Engine._forward",
    "backward": "maskwork.engine.engine.Engine._backward",
    "optimizer": "maskwork.engine.engine.Engine.optimizer_step",
}
"""A micro-batch is one forward and one backward."""


@dataclass
class SimulatedGpu:
    count: int = 8
    """How many GPUs a rank sees."""
    shared: bool = True
    """Whether all ranks see the same GPUs. If not, each has its own, as a Slurm task may."""
    name: str = "NVIDIA H100 80GB HBM3"
    total_memory: int = 80 * 2**30
    bf16: bool = True
    """Without it, `train.precision=auto` is fp32, as on CPUs."""
    triton: bool = False
    """Whether Triton's kernels run, through its slow interpreter. If not, `auto` means the reference."""
    dry: bool = False
    """For counting a full-sized model: no floating-point op or kernel runs, and nothing is sent."""
    patience: float | None = None
    """For tests of hangs: the seconds after which a collective that a peer has not joined counts as stuck.

    The host then runs on, as under NCCL, and blocks at its next wait for the device. Without a patience it stays in
    the collective, because the ops that follow need the values.
    """
    sections: dict[str, str] = field(default_factory=dict)
    """Names, each with the dotted path of a function whose calls are counted apart."""
    reports: Path | str | None = None
    """The folder in which each rank leaves its counts and faults."""

    def run(self, program):
        """Install the device and call `program`. A fault ends the process with the status FAULTY."""
        from tests.simulated_cuda import report

        self.install()
        try:
            program()
        finally:
            if self.reports:
                Path(self.reports).mkdir(parents=True, exist_ok=True)
                self._report_path(os.environ.get("RANK", 0)).write_text(json.dumps(report.summary(), indent=1))
            if report.faults:
                sys.exit(FAULTY)

    def report(self, rank=0):
        """What a finished rank counted; `report.summary` describes it."""
        return json.loads(self._report_path(rank).read_text())

    def install(self):
        """Give this process the device, for good."""
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
        # Dynamo and DeepSpeed inspect torch's functions as they are imported, so they come before the stand-ins.
        importlib.import_module("torch._dynamo")
        from deepspeed.accelerator import set_accelerator
        from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

        from tests.simulated_cuda import graphs, kernels, nccl, ops, report, runtime, tensors

        os.environ["DS_ACCELERATOR"] = "cuda"
        runtime.install(self)
        graphs.install(self.dry)
        tensors.install()
        nccl.install(self.patience, self.dry)
        kernels.install(self.triton, self.dry)
        set_accelerator(CUDA_Accelerator())
        for section, path in self.sections.items():
            owner_path, _, name = path.rpartition(".")
            owner = pkgutil.resolve_name(owner_path)
            setattr(owner, name, report.section(section)(getattr(owner, name)))
        ops.install(self.dry)

    def _report_path(self, rank):
        return Path(self.reports, f"rank-{rank}.json")
