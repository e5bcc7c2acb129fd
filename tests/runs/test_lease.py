import errno
import fcntl

import pytest

from maskwork.errors import UserError
from maskwork.runs import lease
from maskwork.io.files import lock_folder


def no_locks(file, operation):
    raise OSError(errno.ENOSYS, "Function not implemented")


def test_a_file_system_without_locks_still_admits_one_job(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    (tmp_path / ".lock").write_text("a killed job's")
    with lock_folder(tmp_path):
        monkeypatch.setattr(lease, "_MISSED_RENEWALS", 1000)
        with pytest.raises(UserError, match="Another job is using"):
            lock_folder(tmp_path)
    assert not (tmp_path / ".lock").read_text()
