"""TEMPORARY."""

from typing import Any

from maskwork.runs.run_folder import RunFolder


def claim_run_folder(s: Any, collective: Any) -> Any:
    return RunFolder.open(s.out, s.checkpoint, s.data.storage, collective, s.train.branch_from, s.model.family)
