"""The fast way to read from a bucket: many byte ranges at once through obstore, which hardly needs the GIL.

This is only a shortcut beside fsspec. fsspec's driver still finds the credentials and the endpoint. Any range that
fails here is read again through fsspec, which either succeeds or raises an error that names the cause.
"""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from datetime import timedelta
from importlib.util import find_spec
from itertools import chain, groupby
from typing import Any, NamedTuple
from urllib.parse import unquote

from zarrloader.arrays import spans
from zarrloader.storage import requests
from zarrloader.storage.base import ByteRange
from zarrloader.storage.connection import Connection, family_of
from zarrloader.storage.locations import split_query
from zarrloader.text import notice

#: The storage options that can be passed on to obstore. With any other, such as a proxy or a certificate, all reads go
#: through fsspec.
_KNOWN_OPTIONS = {
    "gcs": {"token", "project", "access", "endpoint_url", "requester_pays"},
    "s3": {"anon", "key", "secret", "token", "profile", "endpoint_url", "use_ssl", "requester_pays", "client_kwargs"},
    "http": {"headers"},
}
_KNOWN_S3_CLIENT_OPTIONS = {"endpoint_url", "region_name"}
#: obstore makes at most this many requests at once for one call.
_RANGES_IN_CALL = 10
#: The drivers renew credentials some minutes before they expire, so it is enough to ask them this often.
_RENEWAL_SECONDS = 30
#: After this many reads in a row have failed entirely, obstore is not used for ``requests.PATIENCE`` seconds.
_MOST_FAILURES = 20
_RETRIES = 2

#: Whether obstore may have been loaded before a fork. A worker process may import this module only after its fork, and
#: then the hook below was not there to notice.
_obstore_is_inherited = "obstore" in sys.modules and multiprocessing.parent_process() is not None


def _note_fork() -> None:
    global _obstore_is_inherited
    _obstore_is_inherited = "obstore" in sys.modules  # obstore's threads are gone, so any call would hang


os.register_at_fork(after_in_child=_note_fork)


class _ClientSettings(NamedTuple):
    """The settings from which an obstore client is made. When they change, a new client is needed."""

    url: str
    headers: dict[str, str]
    #: Only for S3, whose requests are signed one by one. The keys are None for anonymous access.
    s3_config: dict[str, Any] | None = None
    s3_keys: dict[str, Any] | None = None


class RangeReader:
    """Reads ranges of the objects in one bucket or on one web server. It can be pickled, and survives ``fork``."""

    def __init__(self, url: str, options: dict[str, Any], connection: Connection) -> None:
        self._url, self._options, self._connection = url, options, connection
        self._family = family_of(url)
        self._is_possible = (
            self._family in _KNOWN_OPTIONS
            and options.keys() <= _KNOWN_OPTIONS[self._family]
            and _KNOWN_S3_CLIENT_OPTIONS.issuperset(options.get("client_kwargs") or ())
            and find_spec("obstore") is not None
        )
        self._client: tuple[_ClientSettings, Any] | None = None
        self._renewal: asyncio.Future[Any] | None = None
        self._region: str | None = None
        self._renewed_at = self._resting_until = 0.0
        self._failures, self._has_worked = 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return RangeReader, (self._url, self._options, self._connection)

    def read(self, ranges: Sequence[ByteRange]) -> list[Any]:
        """A buffer for each range, or None for a range that could not be read. The ranges' keys are whole URLs."""
        if not self._is_possible or _obstore_is_inherited or time.monotonic() < self._resting_until:
            return [None] * len(ranges)
        filesystem = self._connection.filesystem()
        by_object = (list(own) for _, own in groupby(ranges, lambda each: each.key))
        calls = [own[low:high] for own in by_object for low, high in spans(0, len(own), _RANGES_IN_CALL)]
        limit = requests.PATIENCE + sum(each.stop - each.start for each in ranges) / requests.SLOWEST
        try:
            replies = requests.result_of(self._replies(filesystem, calls), filesystem.loop, limit)
        except CancelledError:
            raise
        except Exception as error:
            replies = [error] * len(calls)
        self._count(replies)
        buffers = ([None] * len(call) if isinstance(own, BaseException) else own for call, own in zip(calls, replies))
        return list(chain.from_iterable(buffers))

    def _count(self, replies: list[Any]) -> None:
        if not all(isinstance(reply, BaseException) for reply in replies):
            self._failures, self._has_worked = 0, True
            return
        self._failures += 1
        if self._failures == _MOST_FAILURES and not self._has_worked:
            notice(f"Reads go through the slower driver, since obstore fails: {self._connection.redacted(replies[0])}.")
        if self._failures >= _MOST_FAILURES:
            self._resting_until = time.monotonic() + requests.PATIENCE

    # The methods below run on the event loop.

    async def _replies(self, filesystem: Any, calls: list[list[ByteRange]]) -> list[Any]:
        if self._renewal is None or time.monotonic() > self._renewed_at + _RENEWAL_SECONDS:
            self._renewal, self._renewed_at = asyncio.ensure_future(self._renewed(filesystem)), time.monotonic()
        client = await asyncio.shield(self._renewal)  # other reads wait for it too
        if isinstance(client, Exception):
            self._renewal = None
            raise client
        replies = (
            client.get_ranges_async(self._path(keys[0]), starts=starts, ends=stops, coalesce=0)
            for keys, starts, stops in (zip(*call) for call in calls)
        )
        return await asyncio.gather(*replies, return_exceptions=True)

    def _path(self, url: str) -> str:
        path = url.split("/", 3)[3]
        return unquote(path) if self._family == "http" else path

    async def _renewed(self, filesystem: Any) -> Any:
        """Return a client with fresh credentials, or the error that prevented it.

        The error is returned and not raised, because asyncio prints the error of a task that nobody awaits any more.
        """
        try:
            access = await {"gcs": self._gcs, "s3": self._s3, "http": self._web}[self._family](filesystem)
            if self._client is None or self._client[0] != access:  # a new client has to connect again
                self._client = access, _new_client(access)
        except Exception as error:
            return error
        return self._client[1]

    async def _web(self, filesystem: Any) -> _ClientSettings:
        url, query = split_query(self._url)
        return _ClientSettings("/".join(url.split("/")[:3]) + f"/{query}", dict(self._options.get("headers", {})))

    async def _gcs(self, filesystem: Any) -> _ClientSettings:
        """GCS is read as a web server with a token, since obstore's GCS client would look for its own credentials."""
        headers: dict[str, str] = {}
        filesystem.credentials.apply(headers)
        if payer := filesystem.requester_pays:
            headers["x-goog-user-project"] = payer if isinstance(payer, str) else filesystem.project
        return _ClientSettings(filesystem.base.removesuffix("storage/v1/") + self._url.split("/")[2], headers)

    async def _s3(self, filesystem: Any) -> _ClientSettings:
        from botocore.exceptions import ClientError

        client, bucket = await filesystem.set_session(), self._url.split("/")[2]
        if self._region is None:  # botocore follows a bucket to its region, and obstore does not
            try:
                reply = await client.head_bucket(Bucket=bucket)
            except ClientError as error:  # a refusal names the region too
                reply = error.response
            self._region = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", client.meta.region_name)
        region = self._region or "us-east-1"
        endpoint = re.sub(r"//s3(\.[\w-]+)?\.amazonaws\.com", f"//s3.{region}.amazonaws.com", client.meta.endpoint_url)
        config = {"region": region, "endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
        config |= {"virtual_hosted_style_request": False, "request_payer": bool(filesystem.requester_pays)}
        if filesystem.anon:
            return _ClientSettings(bucket, {}, config | {"skip_signature": True})
        keys = filesystem.key, filesystem.secret, filesystem.token
        if not filesystem.key:
            keys = (await (await filesystem.session.get_credentials()).get_frozen_credentials())[:3]
        return _ClientSettings(bucket, {}, config, dict(zip(("access_key_id", "secret_access_key", "token"), keys)))


def _new_client(access: _ClientSettings) -> Any:
    from obstore.store import HTTPStore, S3Store

    # A reply that has stalled is given up early. One that is only slow is left to the caller's time limit.
    silence = timedelta(seconds=requests.PATIENCE / 12)
    timeouts = {"connect_timeout": silence, "read_timeout": silence, "timeout": timedelta(days=1)}
    options: dict[str, Any] = {
        "client_options": {"allow_http": True, "default_headers": access.headers, **timeouts},
        "retry_config": {"max_retries": _RETRIES, "retry_timeout": silence},
    }
    if access.s3_config is None:
        return HTTPStore(access.url, **options)
    if keys := access.s3_keys:
        options["credential_provider"] = lambda: keys | {"expires_at": None}
    return S3Store(access.url, **access.s3_config, **options)
