from types import SimpleNamespace

import fsspec
import pytest

from maskwork.config import StorageConfig
from maskwork.errors import UserError
from maskwork.io.storage import Storage, redact_url


def failing(*errors):
    """A request that raises these errors in turn, and then succeeds."""
    remaining = list(errors)

    def attempt():
        if remaining:
            raise remaining.pop(0)
        return "data"

    return attempt


@pytest.fixture
def storage():
    return Storage("http://127.0.0.1/corpus", StorageConfig(retries=1))


def test_a_failed_request_is_made_again_as_often_as_the_settings_say(storage):
    assert storage.retry(failing(ConnectionResetError()), "a.tar") == "data"
    with pytest.raises(UserError, match=r"Cannot read a\.tar: second"):
        storage.retry(failing(OSError("first"), OSError("second")), "a.tar")
    assert storage.retries == 2


@pytest.mark.parametrize(
    ("error", "raised"),
    [(TypeError(), TypeError), (KeyError(), KeyError), (PermissionError(), UserError), (ValueError(), UserError)],
)
def test_a_programming_error_or_a_refusal_is_not_retried(storage, error, raised):
    with pytest.raises(raised):
        storage.retry(failing(error), "a.tar")
    assert storage.retries == 0


def error_with(kind, cause=None, **attributes):
    error = kind()
    error.__cause__ = cause
    vars(error).update(attributes)
    return error


REFUSALS = {
    "gcsfs, 403": OSError("Forbidden: b/bucket/o"),
    "gcsfs, 401": error_with(Exception, code=401),
    "Azure": error_with(Exception, response=SimpleNamespace(status_code=403)),
    "the hub": error_with(FileNotFoundError, error_with(OSError, response=SimpleNamespace(status_code=401))),
}


@pytest.mark.parametrize("client", REFUSALS)
def test_no_clients_refusal_is_retried(storage, client):
    with pytest.raises(UserError):
        storage.retry(failing(REFUSALS[client]), "a.tar")
    assert storage.retries == 0


def test_a_client_that_is_not_set_up_is_the_users_mistake(monkeypatch):
    monkeypatch.setattr(fsspec, "filesystem", lambda scheme, **options: failing(ValueError("no account_name"))())
    with pytest.raises(UserError, match="Cannot open az://container/run: no account_name"):
        Storage("az://container/run")


def test_messages_hold_no_password_or_signature():
    assert redact_url("https://ann:secret@127.0.0.1/a.tar?signature=secret") == "https://127.0.0.1/a.tar"
