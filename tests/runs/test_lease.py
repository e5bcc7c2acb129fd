"""One job at a time has a folder that cannot be locked, and a dead one does not keep it."""

import errno
import fcntl
import json
import os
from contextlib import ExitStack, closing

import pytest

from maskwork.config.values import store_url
from maskwork.errors import UserError
from maskwork.io import downloads, lease
from maskwork.io.files import lock_folder
from maskwork.io.object_store import ObjectStore
from maskwork.runs.remote_store import StoredLease


@pytest.fixture
def take(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    with ExitStack() as held:

        def take(holder_id):
            store = ObjectStore(f"file://{tmp_path}")
            made = held.enter_context(closing(lease.Lease(StoredLease(store), holder_id)))
            made.take()
            return made

        yield take


def test_a_live_job_keeps_others_out_until_it_ends(take, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_MISSED_RENEWALS", 1000)  # A busy machine must not make it seem dead.
    first = take("a")
    with pytest.raises(UserError, match=r"Another job, on .*, is using file://"):
        take("b")
    first.confirm()
    first.close()
    assert not (tmp_path / "claim.json").exists()
    take("b").confirm()


@pytest.mark.parametrize("renewed_at", [0, 1e12, "damaged"])
def test_a_dead_jobs_lease_runs_out_whatever_its_clock_said(renewed_at, take, tmp_path):
    (tmp_path / "claim.json").write_text(json.dumps({"job": "1", "host": "h", "seat": "a", "renewed_at": renewed_at}))
    take("b").confirm()


def test_a_job_that_has_lost_its_lease_notices_and_leaves_it(take, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 2)
    monkeypatch.setattr(lease, "_MISSED_RENEWALS", 1000)
    first, second = take("a"), take("a")  # The same holder id does not wait.
    with pytest.raises(UserError, match="Another job"):
        first.confirm()
    first.close()
    second.confirm()


def no_locks(file, operation):
    raise OSError(errno.ENOSYS, "Function not implemented")


def test_a_file_system_without_locks_still_admits_one_job(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    (tmp_path / ".lock").write_text("a killed job's")
    with lock_folder(tmp_path):
        monkeypatch.setattr(lease, "_MISSED_RENEWALS", 1000)
        with pytest.raises(UserError, match=r"Another job, on .*, is using"):
            lock_folder(tmp_path)
    assert not (tmp_path / ".lock").read_text()


@pytest.mark.parametrize(
    "url", ["/disk/run", "s3://", "s3:/b/run", "https://h/run", "file://run", "s3://k:secret@b/run", "s3://b/$RUN"]
)
def test_what_is_no_folder_of_a_store_is_refused(url):
    with pytest.raises(ValueError) as refusal:
        store_url(url)
    assert "secret" not in str(refusal.value)


def test_the_cache_keeps_the_models_in_use_and_the_last_three(model_cache):
    folders = [downloads.cached_folder(bytes([number])) for number in range(6)]
    assert all(folder.is_dir() for folder in folders)
    for number, folder in enumerate(folders):
        os.utime(folder, (number, number))
        if number:
            downloads._in_use.pop(folder).close()
    downloads.cached_folder(bytes([2]))
    assert [number for number, folder in enumerate(folders) if folder.is_dir()] == [0, 2, 4, 5]
