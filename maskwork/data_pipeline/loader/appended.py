"""Where a run stands in a corpus when it takes up appended text: what it has read stays read."""

from collections.abc import Mapping

from maskwork.data_pipeline.loader.positions import DataPosition
from maskwork.data_pipeline.loader.sources import EpochSource, Source


def position_of(source: Source, key: str, origin: str, positions: Mapping[str, DataPosition]) -> DataPosition:
    """The source's own, or else one that follows from that in an earlier version. Keys are those of `LaneCut`."""
    if key in positions:
        return positions[key]
    if isinstance(source, EpochSource):
        lanes = source.lanes
        for appends, fingerprint in reversed(list(enumerate(lanes.corpus.versions))):
            if earlier := positions.get(key.replace(source.fingerprint, fingerprint)):
                return DataPosition(origin, lanes.carried_over(earlier, lanes.corpus.after(appends)))
    return DataPosition(origin)
