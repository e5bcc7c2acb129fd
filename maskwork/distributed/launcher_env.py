"""Finding this process's place under deepspeed, torchrun, mpirun or srun, and saying it in torch's variables."""

import errno
import os
import re
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from maskwork.distributed.collective import Collective, skipping_none
from maskwork.errors import UserError

# Set by mpirun itself. srun sets PMI's variables too, and mpirun inside a Slurm job inherits Slurm's.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS")
# MPI's transports would listen on every interface, although shared memory carries all there is to send.
_MPI_ON_ONE_MACHINE = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo", "OMPI_MCA_btl": "^tcp"}
_HOLDERS: list[socket.socket] = []
_MOST_HELD = 32
"""The servers of older ports have long since started."""


@dataclass(frozen=True)
class _MpiCollective(Collective):
    """The processes of an MPI communicator."""

    world: Any = None

    def broadcast(self, value: Any) -> Any:
        return self.world.bcast(value)

    def reduce(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        return self.world.reduce(value, skipping_none(combine))

    def any(self, flag: bool) -> bool:
        return bool(self.world.allreduce(int(flag)))


def discover_ranks() -> None:
    environment = os.environ
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return
    if any(name in environment for name in _MPI_SIZES):
        found = _from_mpi()
    elif "SLURM_STEP_NUM_TASKS" in environment:
        found = _from_slurm()
    else:
        return
    environment.update(
        {name: str(value) for name, value in found.items() if not (name.startswith("MASTER") and name in environment)}
    )


def why_many_ranks() -> str:
    """For a job whose other ranks do not come: what told this process to expect them, and how to do without."""
    size = os.environ["WORLD_SIZE"]
    if os.environ.get("SLURM_STEP_NUM_TASKS") == size:
        return (
            f"Slurm's variables describe {size} tasks (SLURM_STEP_NUM_TASKS), and each must run this command. "
            "In an interactive shell (srun --pty) only one does: there, run `unset SLURM_STEP_NUM_TASKS` first."
        )
    return f"WORLD_SIZE is {size}, so as many processes must run this command. To run alone, unset RANK and WORLD_SIZE."


def mpi_collective() -> Collective:
    """All the processes that mpirun started, or just this one."""
    if not any(name in os.environ for name in (*_MPI_SIZES, "PMI_SIZE", "PMIX_RANK")):
        return Collective()
    world = _mpi_world()
    return _MpiCollective(world.rank, world.size, world.allgather, world)


def free_port() -> int:
    """A port for a server that starts some seconds later, and that nothing else is given meanwhile.

    It is below the range from which the kernel gives out ports. A socket that never listens holds it against other
    calls of this function, in any process. A server may still bind it, as servers set SO_REUSEADDR.
    """
    holder = socket.socket()
    while not holder.getsockname()[1]:
        try:
            holder.bind(("", 10000 + secrets.randbelow(20000)))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _HOLDERS.append(holder)
    if len(_HOLDERS) > _MOST_HELD:
        _HOLDERS.pop(0).close()
    return int(holder.getsockname()[1])


def _mpi_world() -> Any:
    sizes = (("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"), ("MPI_LOCALNRANKS", "PMI_SIZE"))
    if any(here in os.environ and os.environ[here] == os.environ.get(everywhere) for here, everywhere in sizes):
        os.environ.update({name: value for name, value in _MPI_ON_ONE_MACHINE.items() if name not in os.environ})
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second when there is no MPI library
        raise UserError(
            f"Running under mpirun needs mpi4py and an MPI library ({error}). In the maskwork checkout, run: "
            "pip install '.[mpi]'"
        ) from error
    return MPI.COMM_WORLD


def _from_mpi() -> dict[str, object]:
    """DeepSpeed's own discovery takes the first address of `hostname -I`, even for a job on one machine."""
    world, host = _mpi_world(), socket.gethostname()
    hosts = world.allgather(host)
    return {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "LOCAL_RANK": hosts[: world.rank].count(host),
        "LOCAL_WORLD_SIZE": hosts.count(host),
        "MASTER_ADDR": hosts[0] if len(set(hosts)) > 1 else "127.0.0.1",
        "MASTER_PORT": world.bcast(free_port()),
    }


def _from_slurm() -> dict[str, object]:
    slurm = {name.removeprefix("SLURM_"): value for name, value in os.environ.items() if name.startswith("SLURM_")}
    nodes = int(slurm["STEP_NUM_NODES"])
    tasks = int(slurm["STEP_NUM_TASKS"])
    # The first of "gpu[03-05,09],cpu1" is "gpu03".
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", slurm["STEP_NODELIST"]).split(",")[0]
    return {
        "RANK": slurm["PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": slurm["LOCALID"],
        "LOCAL_WORLD_SIZE": -(-tasks // nodes),
        "MASTER_ADDR": first if nodes > 1 else "127.0.0.1",
        "MASTER_PORT": 20000 + (int(slurm["JOB_ID"]) * 16 + int(slurm["STEP_ID"])) % 10000,
    }
