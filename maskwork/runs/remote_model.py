"""A MODEL that is a URL: a run, one of its checkpoints, an exported folder or a weight file in an object store."""

import re
from pathlib import Path
from typing import NamedTuple

from maskwork.runs.directory import steps_among
from maskwork.checkpoint.format import MANIFEST, Checkpoint
from maskwork.runs.remote import DESCRIPTION, FetchedCheckpoint, FetchedDir, RemoteRun, in_store
from maskwork.config import StorageConfig
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.runs import history
from maskwork.runs.claim import CLAIM
from maskwork.io.downloads import cached_folder
from maskwork.io.object_store import ObjectStore

_SMALL_FILES = (".json", ".txt", ".model", ".jinja")
"""What configurations and tokenizers end in."""
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".hdf5")
_SETTINGS = StorageConfig(retries=5)


class _Found(NamedTuple):
    """What a URL turned out to be."""

    url: str
    """Of the folder."""
    version: bytes
    """Changes with what the folder holds."""
    files: list[str]
    steps: tuple[int, ...] = ()
    """Of a run, the checkpoints to choose from."""
    weights: str = ""
    """The file that the URL named, if it named one."""


def fetch_model(url: str, collective: Collective) -> Checkpoint | Path:
    """A checkpoint, or else the local copy of another program's model."""
    found = collective.run_on_rank0(lambda: _find(url))
    store = ObjectStore(found.url, _SETTINGS)
    folder = collective.run_on_all(lambda: _download(store, found))
    if found.steps:
        checkpoint = FetchedDir(store, list(found.steps), folder).newest(collective)
        assert checkpoint
        return checkpoint
    if MANIFEST in found.files:  # A checkpoint that was copied out of its run.
        checkpoint = collective.run_on_all(lambda: FetchedCheckpoint(store, "", folder))
        collective.run_on_all(lambda: checkpoint.verify(collective.rank, collective.size))
        return checkpoint
    return folder / found.weights


def fetch_description(url: str, settings: StorageConfig = _SETTINGS) -> Checkpoint | None:
    """The newest checkpoint of a run, with the run's tokenizer. No weights are downloaded, and so none are checked."""
    remote = RemoteRun(ObjectStore(_split(url)[0], settings))
    if (manifest := remote.newest_manifest()) is None:
        return None
    step = manifest.progress.step
    folder = _download(remote.store, _Found(remote.url, _version(remote, step), list(DESCRIPTION)))
    return FetchedDir(remote.store, [step], folder).open(step)


def _split(url: str) -> tuple[str, int | None]:
    """A run's URL, and the step if the URL is of one of its checkpoints."""
    match = re.fullmatch(r"(.+)/checkpoints/([^/]+)/*", url)
    steps = steps_among([match[2]]) if match else []
    return (match[1], steps[0]) if match and steps else (url, None)


def _version(remote: RemoteRun, step: int) -> bytes:
    return remote.url.encode() + (remote.store.get(in_store(step, MANIFEST)) or b"")


def _find(url: str) -> _Found:
    run, named = _split(url)
    remote = RemoteRun(store := ObjectStore(run, _SETTINGS))
    entries = store.entries()
    if named is not None or {"config.yaml", "checkpoints", CLAIM} & entries.keys():
        steps = remote.steps()
        if not steps:
            raise UserError(f"The run {remote.url} has no checkpoint yet." if entries else f"{url} does not exist.")
        if named is None and (newest := remote.newest_manifest()) and newest.progress.best_step != newest.progress.step:
            named = newest.progress.best_step or None  # Step 0 is no result.
        if named is not None and named not in steps:
            listed = ", ".join(map(str, steps))
            raise UserError(f"{remote.url} has no checkpoint of step {named}. It has those of: {listed}.")
        chosen = tuple(steps) if named is None else (named,)
        return _Found(remote.url, _version(remote, chosen[-1]), [*DESCRIPTION, history.FILE], chosen)
    weights = ""
    if not entries:
        if not (url.endswith(_WEIGHT_FILES) and store.has("")):
            raise UserError(f"{remote.url} does not exist, or is empty.")
        run, _, weights = remote.url.rpartition("/")
        entries = ObjectStore(run, _SETTINGS).entries()
    files = [name for name, entry in sorted(entries.items()) if entry["type"] != "directory"]
    if MANIFEST in files and not any(name.startswith("rank-") for name in files):
        raise UserError(f"{remote.url} is a prepared corpus, not a model.")
    wanted = [name for name in files if name.endswith(_SMALL_FILES)]
    if weights:
        wanted.append(weights)
    elif MANIFEST not in files:
        kinds = ".safetensors" if any(name.endswith(".safetensors") for name in files) else _WEIGHT_FILES
        wanted += [name for name in files if name.endswith(kinds)]
    stamps = [[entries[name].get(key) for key in ("name", "size", "ETag", "etag", "mtime")] for name in wanted]
    return _Found(run, repr((run, stamps)).encode(), wanted, weights=weights)


def _download(store: ObjectStore, found: _Found) -> Path:
    folder = cached_folder(found.version)
    RemoteRun(store).fetch(found.files, folder)
    return folder
