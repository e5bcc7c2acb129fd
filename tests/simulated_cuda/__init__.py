"""A simulated CUDA device, on which the unmodified product and DeepSpeed's CUDA accelerator run without a GPU.

Tensors stay CPU tensors and every op runs at once. A note on each storage says where it would be, and clocks on the
streams say what a real device would have been free to reorder. docs/contributing.md says how to use it.
"""

from tests.simulated_cuda.gpu import FAULTY, TRAINING_SECTIONS, SimulatedGpu

__all__ = ["FAULTY", "TRAINING_SECTIONS", "SimulatedGpu"]
