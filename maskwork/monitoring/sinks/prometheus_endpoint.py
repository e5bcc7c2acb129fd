"""Serving a rank's metrics over HTTP, and the file that tells Prometheus where all ranks are."""

import json
import logging
import socket
import threading
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.registry import Collector

from maskwork.config import MonitoringConfig
from maskwork.io.files import write_atomically
from maskwork.monitoring.record import RunInfo
from maskwork.runs.layout import RunFiles

logger = logging.getLogger(__name__)


class Target(NamedTuple):
    """Where one rank is scraped."""

    address: str | None
    """None if the rank serves nothing."""
    machine: str
    rank: int
    stage: int


class Endpoint:
    """An HTTP server on `monitoring.port` plus the local rank, or on any free port if that one is taken."""

    def __init__(self, settings: MonitoringConfig, run: RunInfo, metrics: Collector) -> None:
        registry = CollectorRegistry()
        registry.register(metrics)
        self.server, self.address = None, None
        ports = (settings.port + run.local_rank, 0) if settings.port else (0,)
        for port in ports:
            try:
                self.server, _ = start_http_server(port, settings.host, registry)
            except (OSError, OverflowError) as error:
                remedy = "taking a free port" if port else "continuing without"
                logger.warning(f"Rank {run.rank} cannot serve metrics on {settings.host}:{port} ({error}); {remedy}.")
            else:
                host = socket.gethostname() if settings.host in ("0.0.0.0", "::") else settings.host
                self.address = f"{f'[{host}]' if ':' in host else host}:{self.server.server_port}"
                break
        self.target = Target(self.address, socket.gethostname(), run.rank, run.mesh.pipeline.index)

    def close(self) -> None:
        if server := self.server:
            # Its thread notices only twice a second; nothing needs to wait for that.
            threading.Thread(target=lambda: (server.shutdown(), server.server_close()), daemon=True).start()  # type: ignore[func-returns-value]


def write_targets(run: Path, targets: list[Target]) -> None:
    """Write the targets file, for a Prometheus on the machine of the first target or beyond it.

    Another machine's loopback address is left out: scraping it would reach a different rank.
    """
    entries, hidden = [], 0
    for address, machine, rank, stage in targets:
        if address and machine != targets[0].machine and address.startswith(("127.", "localhost:", "[::1]")):
            hidden += 1
        elif address:
            labels = {"run": run.resolve().name, "rank": str(rank), "stage": str(stage)}
            entries.append({"targets": [address], "labels": labels})
    if hidden:
        logger.warning("Prometheus cannot reach the %d ranks on other machines. Set monitoring.host=0.0.0.0.", hidden)
    try:
        write_atomically(RunFiles(run).targets, json.dumps(entries, indent=1))
    except OSError as error:
        logger.warning("Cannot write %s: %s.", RunFiles(run).targets, error.strerror)
