"""How a run shows itself."""

from typing import Annotated

from pydantic import Field

from maskwork.config.section import Section


class MonitoringConfig(Section):
    host: str = "127.0.0.1"
    """The address that the Prometheus endpoints listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 9400
    """Port of a node's first rank; 0 takes any free one."""
