"""Fast paths that some rank has given up during a run, such as CUDA graphs."""

import logging
from collections.abc import Callable, Mapping

from maskwork.config.training import TrainConfig
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError

logger = logging.getLogger(__name__)


class Fallbacks:
    """Says once, in the log and in the run's status, why a fast path has given way to the plain one."""

    def __init__(self, collective: Collective, record: Callable[[Mapping[str, str]], None]) -> None:
        self._collective, self.record = collective, record
        self._reported: set[str] = set()

    def has_news(self, own: Mapping[str, str]) -> bool:
        """`own` has this rank's reasons, by the path's name."""
        return not own.keys() <= self._reported

    def report(self, own: Mapping[str, str], train: TrainConfig) -> None:
        """All ranks call it together. A path that the user has forced is an error instead."""
        news: dict[str, str] = {}
        for rank, reasons in enumerate(self._collective.gather(dict(own))):
            where = f"on rank {rank}, " if self._collective.size > 1 else ""
            news = {name: where + reason for name, reason in reasons.items() if name not in self._reported} | news
        self._reported |= news.keys()
        if "graphs" in news and train.graphs == "on":
            raise UserError(f"train.graphs is on, but CUDA graphs fail: {news['graphs']}. Set train.graphs=auto.")
        if news and self._collective.rank == 0:
            for name, reason in news.items():
                logger.warning("Training continues without the fast path '%s', more slowly: %s.", name, reason)
            self.record(news)
