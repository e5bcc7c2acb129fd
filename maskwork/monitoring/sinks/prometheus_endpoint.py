"""Serving a rank's metrics, and telling Prometheus where all ranks are."""

import json
import logging
import socket
import threading
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.registry import Collector

from maskwork.config import MonitoringConfig
from maskwork.io.files import write_atomically
from maskwork.monitoring.record import RunInfo

TARGETS = "prometheus-targets.json"

logger = logging.getLogger(__name__)


class Endpoint:
    def __init__(self, settings: MonitoringConfig, run: RunInfo, metrics: Collector) -> None:
        registry, self.run = CollectorRegistry(), run
        registry.register(metrics)
        self.server, self.address = None, None
        for port in dict.fromkeys((settings.port and settings.port + run.local_rank, 0)):
            try:
                self.server, _ = start_http_server(port, settings.host, registry)
            except (OSError, OverflowError) as error:
                remedy = "taking a free port" if port else "going on without"
                logger.warning(f"Rank {run.rank} cannot serve metrics on {settings.host}:{port} ({error}); {remedy}.")
            else:
                host = socket.gethostname() if settings.host in ("0.0.0.0", "::") else settings.host
                self.address = f"{f'[{host}]' if ':' in host else host}:{self.server.server_port}"
                break

    def target(self, name: str) -> list[dict[str, Any]]:
        labels = {"run": name, "rank": str(self.run.rank), "stage": str(self.run.mesh.pp_rank)}
        return [{"targets": [self.address], "labels": labels}] if self.address else []

    def close(self) -> None:
        if server := self.server:
            # Its thread notices only twice a second; nothing needs to wait for that.
            threading.Thread(target=lambda: (server.shutdown(), server.server_close()), daemon=True).start()  # type: ignore[func-returns-value]


def write_targets(run: Path, targets: list[dict[str, Any]]) -> None:
    try:
        write_atomically(run / TARGETS, json.dumps(targets, indent=1))
    except OSError as error:
        logger.warning("Cannot write %s: %s.", run / TARGETS, error.strerror)
