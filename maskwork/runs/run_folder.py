"""TEMPORARY: the old start-up's view of `RunWriter`."""

from typing import Any

from maskwork.config.phases import phases_after
from maskwork.planning.amendment import StoredRun
from maskwork.planning.resolve import with_vocabulary
from maskwork.runs.writer import RunWriter


class RunFolder(RunWriter):
    amend = False

    def stored_run(self, family: str, amend: bool = False) -> Any:
        stored, self.amend = self.checkpoint or self.stored_settings, amend
        folder = self.parent or self.files.folder
        return StoredRun.of(folder, stored, family, amend or bool(self.parent)) if stored else None

    def resumed_bundle(self, settings: Any, stored: Any) -> Any:
        self.check(phases_after(settings, self._point.step), self.amend)
        bundle = self.tokenizer()
        self._collective.run_on_all(lambda: bundle and stored.check(with_vocabulary(settings, bundle)))
        return bundle

    def begin(self, job: Any) -> None:
        if job.config.task:
            self.check(phases_after(job.config, 0))
        digests = {"held_out": job.held_out, "copies": job.copies, **job.command}
        super().begin(job.config, job.bundle, job.start, digests, job.locations)

    def loaded(self, branch_from: Any) -> None:
        super().loaded()
