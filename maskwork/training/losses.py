"""TEMPORARY: until its importers have moved."""

from maskwork.collation import Totals
from maskwork.collation import count_rows as count_targets
from maskwork.steps.reporting import SummedLosses as LossAccumulator

__all__ = ["LossAccumulator", "Totals", "count_targets"]
