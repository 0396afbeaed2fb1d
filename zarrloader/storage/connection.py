"""Opens one fsspec file system for each URL and process, and keeps credentials out of its error messages."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

from zarrloader.errors import StorageError
from zarrloader.storage.locations import WEB_PROTOCOLS, login_of, protocol_of, split_query

#: The family of each protocol. A family's driver is installed by the zarrloader extra of the same name.
_FAMILIES = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3", "http": "http", "https": "http"}
#: Settings that each driver needs. botocore keeps only 10 connections, far fewer than we have requests in flight, and
#: aiohttp uses HTTP_PROXY only if it is told to.
_DEFAULTS: dict[str, tuple[str, dict[str, Any]]] = {
    "s3": ("config_kwargs", {"max_pool_connections": 64}),
    "gcs": ("session_kwargs", {"trust_env": True}),
    "http": ("client_kwargs", {"trust_env": True}),
}
#: A shorter option value is taken to be a setting and not a secret. Hiding it would garble the message.
_SHORTEST_SECRET = 6
#: Our messages quote at most this many characters of a driver's error.
_MOST_QUOTED = 300

# gcsfs logs a traceback for each error that it also raises.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def _forget_after_fork() -> None:
    """A forked child inherits neither the event loop's thread nor a thread that may have held the lock."""
    global _lock, _loop
    _lock = threading.Lock()
    _loop = None


os.register_at_fork(after_in_child=_forget_after_fork)


def _running_loop() -> asyncio.AbstractEventLoop:
    # We run our own loop, because sharing fsspec's with zarr-python's clients causes a traceback at exit.
    global _loop
    if _loop is None:
        _loop = asyncio.new_event_loop()
        threading.Thread(target=_loop.run_forever, name="fsspec-loop", daemon=True).start()
    return _loop


def family_of(url: str) -> str:
    """The URL's family: "gcs", "s3" or "http", or an empty text for any other kind of URL."""
    return _FAMILIES.get(protocol_of(url), "")


def driver_of(protocol: str) -> Any:
    """The class of a protocol's file system."""
    import fsspec

    try:
        if protocol in WEB_PROTOCOLS:
            from zarrloader.storage.web import WebFileSystem

            return WebFileSystem
        driver = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        extra = _FAMILIES.get(protocol)
        step = f"Install it with: pip install 'zarrloader[{extra}]'" if extra else str(error)
        raise StorageError(f"{protocol}:// needs a driver that is not installed. {step}") from None
    if driver.__module__.startswith("gcsfs."):
        # gcsfs's default class keeps a gRPC channel open, with which a forked child crashes or hangs.
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem
    return driver


class Connection:
    """A lazily opened file system that survives pickling and ``fork``."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url = url
        self._options = options
        self._by_process: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self._url, self._options)

    def filesystem(self) -> Any:
        process = os.getpid()
        with _lock:
            if process not in self._by_process:
                self._by_process[process] = self._connect()
            return self._by_process[process]

    def _connect(self) -> Any:
        protocol = protocol_of(self._url)
        driver = driver_of(protocol)
        # The listings cache would hide what other writers have made.
        options = {**self._options, "use_listings_cache": False, "skip_instance_cache": True}
        if driver.async_impl:
            options["loop"] = _running_loop()
        if family := family_of(self._url):
            option, defaults = _DEFAULTS[family]
            options[option] = defaults | (options.get(option) or {})
        try:
            if protocol in WEB_PROTOCOLS:
                return driver(self._url, **options)
            # fsspec.url_to_fs does the same, but it would not let us choose the class.
            return driver(**driver._get_kwargs_from_urls(self._url) | options)  # noqa: SLF001
        except Exception as error:
            raise StorageError(
                f"Cannot set up {protocol}:// access: {self.redacted(error)}. "
                "Check the credentials and the storage options."
            ) from None

    def redacted(self, error: BaseException) -> str:
        """An error's message on one line, without the options' values or any URL's login and query."""
        message = " ".join(str(error).split()) or type(error).__name__
        # A driver may quote the URL in its own way, or name one that it was redirected to.
        message = re.sub(r"\?[^\s'\"]*=[^\s'\"]*", "", message)
        login = login_of(self._url)
        from_url = (login, login.partition(":")[2], split_query(self._url)[1])
        for secret in [*_possible_secrets(self._options), *filter(None, from_url)]:
            message = message.replace(secret, "***")
        return message[:_MOST_QUOTED].rstrip(".")


def _possible_secrets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for inner in value.values():
            yield from _possible_secrets(inner)
    elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        yield value
