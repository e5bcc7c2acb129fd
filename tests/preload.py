"""What the fork server imports once, so that test ranks start in milliseconds. It does no tensor work."""

import gc
import importlib

from maskwork.config import FAMILIES, Config, Settings
from maskwork.engine.zero import load_deepspeed
from maskwork.model_parallel.tensor_parallel import megatron_mappings

load_deepspeed("cpu")
megatron_mappings()
for module in (
    "maskwork.launcher.cli",
    "maskwork.training.run",
    "maskwork.ops.cpu",
    *(path.partition(":")[0] for path in FAMILIES.values()),
    "tests.simulated_cuda.nccl",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "webdataset",
    "pytest",
    "torch._dynamo",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
):
    importlib.import_module(module)
for section in (Settings, Config):
    section.model_rebuild()
gc.freeze()  # Or each rank's first collection would copy every page of the server.
