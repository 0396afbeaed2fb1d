"""Makes ``RemoteStorage``'s calls to fsspec, and adds time limits, retries, cancellation and plain error messages."""

from __future__ import annotations

import asyncio
import errno
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, wait
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from zarrloader.errors import Refused, StorageError
from zarrloader.storage.connection import Connection
from zarrloader.storage.local import disk_error
from zarrloader.storage.locations import WEB_PROTOCOLS, protocol_of
from zarrloader.storage.parallel import stop_if_abandoned

if TYPE_CHECKING:
    from tenacity import Retrying

#: Seconds after which a request that keeps failing is given up.
PATIENCE = 60.0
#: Seconds between attempts. The pause doubles from the first to the longest.
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
#: Seconds that even the last attempt gets for an answer.
_SHORTEST_ATTEMPT = 1.0
#: A transfer slower than this many bytes a second counts as stalled.
SLOWEST = 256 << 10
#: Seconds that a waiting thread may take to notice that it was abandoned.
_POLL = 0.1

#: The drivers' errors are recognised by their class names, since the drivers may not be installed. These errors mean
#: that there are no credentials.
_NO_CREDENTIALS = {
    *("NoCredentialsError", "PartialCredentialsError", "UnauthorizedSSOTokenError", "SSOTokenLoadError"),
    *("DefaultCredentialsError", "NonRetryableError", "CredentialUnavailableError"),
}
#: These errors mean that the service which renews credentials has failed, perhaps only for a moment.
_NOT_RENEWED = {"CredentialRetrievalError", "TokenRetrievalError", "RefreshError"}
#: These errors mean that the request itself is wrong, so a retry would fail too.
_MISTAKES = (ValueError, TypeError, NotImplementedError)
_BAD_REQUESTS = (HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_PROVIDE_CREDENTIALS = (
    "Provide credentials that may use the bucket "
    "(gcloud auth application-default login, the AWS variables, or a storage option)."
)


class _Transient(Exception):
    """A failure that may be gone at the next attempt. Its message contains no credentials."""


class Client:
    """Makes the requests for one URL and its options. It survives pickling and ``fork``."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def path(self, url: str) -> str:
        """Convert a URL to the form that the file system's methods take and return."""
        # Every driver overrides this private method, and the only public way to call it creates a new file system.
        return self._connection.filesystem()._strip_protocol(url)  # noqa: SLF001

    def call(self, method: str, url: str, *args: Any, size: int = 0, local: str = "", **kwargs: Any) -> Any:
        """Call a file system method on ``url``, and retry until it works or time is up.

        ``size`` is about how many bytes are moved, and lengthens the time limit. For an upload, ``local`` is the local
        file, which fsspec's methods take before the URL.
        """
        filesystem = self._connection.filesystem()
        paths = (local, self.path(url)) if local else (self.path(url),)
        deadline = time.monotonic() + PATIENCE

        def request() -> Any:
            if not filesystem.async_impl:
                return getattr(filesystem, method)(*paths, *args, **kwargs)
            # `_method` is fsspec's name for a method's coroutine. Unlike the method, the coroutine can be cancelled.
            coroutine = getattr(filesystem, f"_{method}")(*paths, *args, **kwargs)
            time_left = max(deadline - time.monotonic(), _SHORTEST_ATTEMPT)
            return result_of(coroutine, filesystem.loop, time_left + size / SLOWEST)

        try:
            return _retrying()(self._attempt, request, url)
        except _Transient as failure:
            raise _unreachable(url, str(failure)) from None

    def _attempt(self, request: Callable[[], Any], url: str) -> Any:
        """Make a request once. Raise ``_Transient`` for a failure that is worth another attempt."""
        try:
            return request()
        except (FileNotFoundError, FileExistsError, CancelledError, StorageError):
            raise
        except Exception as error:
            cause, causes = self._connection.redacted(error), list(_with_causes(error))
            status = next(filter(None, map(_status, causes)), None)
            kinds = {type(each).__name__ for each in causes}
            if kinds & _NO_CREDENTIALS:
                raise StorageError(f"Cannot sign a request for {url}: {cause}. {_PROVIDE_CREDENTIALS}") from None
            if kinds & _NOT_RENEWED:
                raise _Transient(f"the credentials could not be renewed ({cause})") from None
            if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            if status == HTTPStatus.PRECONDITION_FAILED:  # the only condition that we set is that of `create`
                raise FileExistsError(url) from None
            if status in _REFUSALS or isinstance(error, PermissionError):
                raise _refused(url, cause) from None
            if any(getattr(each, "errno", None) == errno.EMFILE for each in causes):
                raise disk_error("reach", url, OSError(errno.EMFILE, os.strerror(errno.EMFILE))) from None
            if isinstance(error, _MISTAKES) or status in _BAD_REQUESTS:
                raise _unreachable(url, cause) from None
            raise _Transient(cause) from None


def _retrying() -> Retrying:
    # tenacity is imported late because it loads Tornado where that is installed, and local work never needs it.
    import tenacity

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_Transient),
        wait=tenacity.wait_exponential(multiplier=_FIRST_PAUSE, max=_LONGEST_PAUSE),
        stop=tenacity.stop_before_delay(PATIENCE),
        sleep=_sleep,
        reraise=True,
    )


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and all that led to it. The drivers wrap the errors of the libraries that they use."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int | None:
    """The HTTP status, from where aiohttp, gcsfs, Azure's client or botocore keeps it."""
    for name in ("status", "code", "status_code"):
        if isinstance(status := getattr(error, name, None), int):
            return status
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    # For this one status, gcsfs keeps the name and drops the number.
    return HTTPStatus.FORBIDDEN if type(error) is OSError and str(error).startswith("Forbidden: ") else None


def _refused(url: str, cause: str) -> Refused:
    is_web = protocol_of(url) in WEB_PROTOCOLS
    remedy = "Give a URL with a valid signature or login." if is_web else _PROVIDE_CREDENTIALS
    return Refused(f"Access to {url} was refused: {cause}. {remedy}")


def _unreachable(url: str, cause: str) -> StorageError:
    return StorageError(f"Cannot reach {url}: {cause}. Check the URL and the network, then run it again.")


def _sleep(seconds: float) -> None:
    """A pause that ends early if the thread is abandoned."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        stop_if_abandoned()
        time.sleep(min(left, _POLL))


def result_of(coroutine: Any, loop: asyncio.AbstractEventLoop, limit: float) -> Any:
    """Run a coroutine on ``loop`` and return its result.

    It is cancelled after ``limit`` seconds, or if this thread's work is abandoned.
    """
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    end = time.monotonic() + limit
    try:
        while not wait([future], _POLL).done:
            stop_if_abandoned()
            if time.monotonic() > end:
                raise TimeoutError(f"no answer in {limit:.0f} s")
        return future.result()
    finally:
        future.cancel()
