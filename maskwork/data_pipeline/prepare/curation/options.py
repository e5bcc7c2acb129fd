"""The options of curation. A preparation that has none imports nothing else of this package, and starts sooner."""

from collections.abc import Sequence
from dataclasses import dataclass

from maskwork.data_pipeline.readers import InputFile
from maskwork.data_pipeline.shard_format import Deduplication


@dataclass(frozen=True)
class Curation:
    """What the user has asked to drop."""

    deduplicate: Deduplication | None = None
    benchmarks: Sequence[InputFile] = ()
    filters: Sequence[str] = ()
    """Each as `module:NAME`."""

    def __bool__(self) -> bool:
        return bool(self.deduplicate or self.benchmarks or self.filters)

    @property
    def description(self) -> str:
        described = f"{self.deduplicate} {list(self.benchmarks)}"
        if self.filters:
            from maskwork.data_pipeline.prepare.curation.filters import Filters

            described += f" {Filters(self.filters).description}"
        return described
