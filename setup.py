"""Builds the CPU kernels, once per instruction set. They need no headers of torch or Python."""

import platform
import warnings
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# setuptools says this of every editable install: a working folder's `maskwork/` would be imported first.
warnings.filterwarnings("ignore", "Editable installation")

SOURCES = Path("maskwork/ops/cpu/src")
FLAGS = ["-std=c++17", "-O2", "-g0", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
BUILDS = {"portable": []}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ["-mavx2", "-mfma"]
    BUILDS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        # The builds share their sources, so each needs its own folder of object files.
        shared = self.build_temp
        self.build_temp = str(Path(shared, extension.name))
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = shared


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"maskwork.ops.cpu._{name}",
            sources=sorted(map(str, SOURCES.glob("*.cpp"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-fopenmp"],
            language="c++",
            optional=True,  # Without a compiler, train.backend=reference runs.
        )
        for name, flags in BUILDS.items()
    ],
)
