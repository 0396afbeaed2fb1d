"""Calls to an fsspec file system: one instance per process, deadlines, retries and plain errors."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, wait
from typing import Any

from zarrloader.errors import StorageError
from zarrloader.storage.parallel import stop_if_abandoned

#: Seconds after which a request that keeps failing is given up.
PATIENCE = 60.0
#: A transfer slower than this many bytes a second counts as stalled.
_SLOWEST = 256 << 10
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3"}
_DENIED = re.compile(r"credential|forbidden|anonymous caller|access ?denied|unauthori[sz]ed", re.IGNORECASE)

# gcsfs logs a traceback for each error that it also raises.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())

_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _loops.clear()


os.register_at_fork(after_in_child=_forget_after_fork)


def _loop() -> asyncio.AbstractEventLoop:
    # Sharing fsspec's loop with zarr's clients ends in a traceback at exit.
    if not _loops:
        _loops.append(asyncio.new_event_loop())
        threading.Thread(target=_loops[0].run_forever, name="fsspec-loop", daemon=True).start()
    return _loops[0]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for inner in value.values():
            yield from _strings(inner)
    elif isinstance(value, str) and len(value) > 5:
        yield value


class Client:
    """A lazily opened file system that survives pickling and ``fork``."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url, self._options = url, options
        self._opened: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._url, self._options)

    def path(self, url: str) -> str:
        return self._filesystem()._strip_protocol(url)

    def _filesystem(self) -> Any:
        with _lock:
            if os.getpid() not in self._opened:
                self._opened[os.getpid()] = self._connect()
            return self._opened[os.getpid()]

    def _connect(self) -> Any:
        import fsspec

        protocol = self._url.split("://")[0]
        try:
            kind = fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            extra = _EXTRAS.get(protocol)
            step = f"Install it with: pip install 'zarrloader[{extra}]'" if extra else str(error)
            raise StorageError(f"{protocol}:// needs a driver that is not installed. {step}") from None
        # The listings cache would hide what other writers have made.
        options = {**self._options, "use_listings_cache": False, "skip_instance_cache": True}
        if kind.async_impl:
            options["loop"] = _loop()
        if _EXTRAS.get(protocol) == "s3":
            options["config_kwargs"] = {"max_pool_connections": 64, **options.get("config_kwargs", {})}
        try:
            return fsspec.url_to_fs(self._url, **options)[0]
        except Exception as error:
            raise StorageError(
                f"Cannot set up {protocol}:// access: {self._redacted(error)}. "
                "Check the credentials and the storage options."
            ) from None

    def _redacted(self, error: BaseException) -> str:
        message = " ".join(str(error).split()) or type(error).__name__
        for secret in [*_strings(self._options), *re.findall(r"://([^/]*)@", self._url)]:
            message = message.replace(secret, "***")
        return message[:300].rstrip(".")

    def call(self, method: str, url: str, *args: Any, size: int = 0, local: str = "", **kwargs: Any) -> Any:
        """Run a file system method on ``url``, moving about ``size`` bytes, until it works or time is up."""
        filesystem = self._filesystem()
        arguments = (*([local] if local else []), self.path(url), *args)
        deadline = time.monotonic() + PATIENCE
        pause = 0.1
        while True:
            try:
                if not filesystem.async_impl:
                    return getattr(filesystem, method)(*arguments, **kwargs)
                limit = max(deadline - time.monotonic(), 1) + size / _SLOWEST
                return _run(getattr(filesystem, f"_{method}")(*arguments, **kwargs), filesystem.loop, limit)
            except (FileNotFoundError, FileExistsError, CancelledError):
                raise
            except Exception as error:
                status, cause = getattr(error, "code", None), self._redacted(error)
                if status == 416 or "not satisfiable" in cause.lower():
                    return b""
                if status in (401, 403) or isinstance(error, PermissionError) or _DENIED.search(cause):
                    raise StorageError(
                        f"Access to {url} was refused: {cause}. Provide credentials that may use the bucket "
                        "(gcloud auth application-default login, the AWS variables, or a storage option)."
                    ) from None
                final = isinstance(error, ValueError | TypeError | NotImplementedError)
                if final or time.monotonic() + pause > deadline:
                    raise StorageError(
                        f"Cannot reach {url}: {cause}. Check the URL and the network, then run it again."
                    ) from None
            _sleep(pause)
            pause = min(2 * pause, 5)


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        stop_if_abandoned()
        time.sleep(min(left, 0.1))


def _run(coroutine: Any, loop: asyncio.AbstractEventLoop, limit: float) -> Any:
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    end = time.monotonic() + limit
    try:
        while not wait([future], 0.1).done:
            stop_if_abandoned()
            if time.monotonic() > end:
                raise TimeoutError(f"no answer in {limit:.0f} s")
        return future.result()
    finally:
        future.cancel()
