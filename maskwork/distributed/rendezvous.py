"""How ranks first find each other: the key-value store at MASTER_ADDR, and the network interface for gloo."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch.distributed as dist

from maskwork.errors import UserError

LOOPBACK = ("127.0.0.1", "localhost")
_JOIN_TIMEOUT = timedelta(minutes=30)


def address_towards(host: str) -> str:
    """The address of this machine that reaches `host`. Nothing is sent."""
    try:
        family, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UserError(f"Cannot reach the first rank's host, {host}: {error}.") from error


def open_store(master: str, rank: int, size: int) -> dist.Store:
    """Connect to the job's store. Rank 0 serves it, unless torchrun already does."""
    if size == 1:
        return dist.HashStore()
    if "MASTER_PORT" not in os.environ:
        raise UserError("WORLD_SIZE is set, but MASTER_PORT is not. Start the ranks with --ranks or with a launcher.")
    port = int(os.environ["MASTER_PORT"])
    served_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serves = rank == 0 and not served_by_torchrun
    try:
        # Left to itself, the store listens on every interface.
        listener = socket.create_server((LOOPBACK[0], port)).detach() if serves and master in LOOPBACK else None
        store = dist.TCPStore(master, port, size, serves, _JOIN_TIMEOUT, master_listen_fd=listener)
    except (OSError, dist.DistError) as error:
        raise UserError(f"The ranks cannot meet at {master}:{port}: {str(error).splitlines()[0]}") from error
    if served_by_torchrun:
        # Its store outlives a restart, and still holds the addresses of the dead ranks.
        return dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    return store


def choose_gloo_interface(store: dist.Store, master: str, rank: int, size: int) -> None:
    """Name the interface that reaches the other ranks. gloo would go by the host's name, which is often loopback."""
    address = address_towards(master)
    store.set(f"address of rank {rank}", address)
    if _is_loopback(address):
        # This is the first node, whose own name may resolve to 127.0.1.1. It takes the route to another node.
        addresses = (value.decode() for value in store.multi_get([f"address of rank {r}" for r in range(size)]))
        address = address_towards(next((other for other in addresses if not _is_loopback(other)), LOOPBACK[0]))
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
