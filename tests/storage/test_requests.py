"""The retry policy, against a file system that fails as it is told to and a clock that only pauses move."""

import threading
import time
from concurrent.futures import CancelledError
from contextvars import copy_context

import pytest

from zarrloader.errors import StorageError
from zarrloader.storage import requests
from zarrloader.storage.connection import Connection
from zarrloader.storage.parallel import abandoned


class Scripted:
    """Raises the errors in turn and then answers."""

    async_impl = False

    def __init__(self):
        self.errors = []
        self.now = 0.0
        self.asked_at = []

    def sleep(self, seconds):
        self.now += max(seconds, 1e-9)

    def _strip_protocol(self, url):
        return url

    def cat_file(self, path):
        self.asked_at.append(self.now)
        if self.errors:
            raise self.errors.pop(0)
        return b"answer"


@pytest.fixture
def filesystem(monkeypatch):
    scripted = Scripted()
    monkeypatch.setattr(Connection, "filesystem", lambda _: scripted)
    monkeypatch.setattr(time, "monotonic", lambda: scripted.now)
    monkeypatch.setattr(time, "sleep", scripted.sleep)
    return scripted


def read():
    return requests.Client(Connection("mock://bucket", {"token": "SECRET-token"})).call("cat_file", "mock://bucket/key")


def with_status(code):
    error = OSError("failed")
    error.code = code
    return error


def test_pauses_double_up_to_five_seconds(filesystem):
    filesystem.errors = [with_status(503)] * 8
    assert read() == b"answer"
    assert filesystem.asked_at == pytest.approx([0, 0.1, 0.3, 0.7, 1.5, 3.1, 6.3, 11.3, 16.3])


def test_it_gives_up_rather_than_pause_past_the_deadline(filesystem):
    filesystem.errors = [ConnectionError("no route for SECRET-token")] * 100
    with pytest.raises(StorageError, match=r"Cannot reach mock://bucket/key: no route for \*\*\*\. Check") as raised:
        read()
    assert filesystem.now == filesystem.asked_at[-1] == pytest.approx(56.3)
    assert raised.value.__cause__ is None and raised.value.__suppress_context__


@pytest.mark.parametrize(
    ("error", "expected", "message"),
    [
        (FileNotFoundError("key"), FileNotFoundError, "key"),
        (FileExistsError("key"), FileExistsError, "key"),
        (CancelledError("stop"), CancelledError, "stop"),
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
        (with_status(403), StorageError, "was refused"),
        (PermissionError("no"), StorageError, "was refused"),
        (ValueError("bad request"), StorageError, "Cannot reach"),
    ],
)
def test_final_failures_are_not_retried(filesystem, error, expected, message):
    filesystem.errors = [error]
    with pytest.raises(expected, match=message):
        read()
    assert len(filesystem.asked_at) == 1


def test_a_range_past_the_end_is_empty(filesystem):
    filesystem.errors = [with_status(416)]
    assert read() == b""


def test_an_abandoned_thread_does_not_try_again(filesystem):
    def abandoned_read():
        signal = threading.Event()
        signal.set()
        abandoned.set(signal)
        read()

    filesystem.errors = [with_status(503)]
    with pytest.raises(CancelledError):
        copy_context().run(abandoned_read)
    assert filesystem.asked_at == [0] and filesystem.now == 0


def failed_renewals():
    from botocore.exceptions import CredentialRetrievalError
    from google.auth.exceptions import RefreshError

    as_gcsfs_wraps_it = with_status(401)
    as_gcsfs_wraps_it.__cause__ = RefreshError("busy")
    return [CredentialRetrievalError(provider="container-role", error_msg="503"), as_gcsfs_wraps_it]


def test_a_failed_renewal_of_credentials_is_retried(filesystem):
    filesystem.errors = failed_renewals()
    assert read() == b"answer"


def test_words_in_a_message_make_no_refusal(filesystem):
    filesystem.errors = [ConnectionError("Cannot connect to forbidden-credentials.example, access denied")]
    assert read() == b"answer"


def test_missing_credentials_are_final_and_no_refusal(filesystem):
    from botocore.exceptions import NoCredentialsError

    filesystem.errors = [NoCredentialsError()]
    with pytest.raises(StorageError, match="Provide credentials") as raised:
        read()
    assert type(raised.value) is StorageError
