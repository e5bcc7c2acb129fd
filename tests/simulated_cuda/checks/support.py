"""Running a test's own small program on the simulated device."""

import tempfile

from tests.ranks import launch
from tests.simulated_cuda import FAULTY, SimulatedGpu


def assert_fault(program, fault, ranks=1, **gpu):
    ended = launch(program=program, ranks=ranks, gpu=SimulatedGpu(**gpu))
    assert ended.status == FAULTY, ended.err
    assert any(line.startswith("Simulated GPU: ") and fault in line for line in ended.err.splitlines()), ended.err


def run_clean(program, ranks=1, **gpu):
    """The first rank's report. The program's own assertions count too."""
    with tempfile.TemporaryDirectory() as folder:
        gpu = SimulatedGpu(reports=folder, **gpu)
        launch(program=program, ranks=ranks, gpu=gpu).ok()
        return gpu.report()
