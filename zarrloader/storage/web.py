"""The fsspec file system for plain ``http(s)://`` URLs, whose files can be read but neither listed nor written."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from zarrloader.errors import CannotList, StorageError
from zarrloader.storage.locations import split_query

#: The characters that are not quoted in a path. ``%`` is among them, so that a path that is quoted already stays the
#: same, which a signed URL needs.
_UNQUOTED = "/:@!$&'()*+,;=~[]%"


class WebFileSystem(HTTPFileSystem):
    """Unlike fsspec's class, this notices a server that ignores ``Range``, and tells a missing file from a failure."""

    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(**options)
        given, self._query = split_query(url)
        # The scheme, the login and the host. The URLs that callers pass later have no login.
        self._origin = "/".join(given.split("/")[:3])

    @asynccontextmanager
    async def _get(self, url: str, byte_range: str | None) -> AsyncIterator[Any]:
        path = "/".join(url.split("/")[3:])
        address = URL(f"{URL(self._origin)}".rstrip("/") + f"/{quote(path, _UNQUOTED)}{self._query}", encoded=True)
        # Ranges and sizes must be those of the file, not of a copy that the server compresses on the way.
        headers = {**self.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if byte_range:
            headers["Range"] = f"bytes={byte_range}"
        session = await self.set_session()
        async with session.get(address, **self.kwargs | {"headers": headers}) as response:
            if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
                raise FileNotFoundError(url)
            if response.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                response.raise_for_status()
            yield response

    async def _cat_file(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        async with self._get(url, None if end is None else f"{start}-{end - 1}") as response:
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            if end is not None and response.status != HTTPStatus.PARTIAL_CONTENT:
                all_was_wanted = start == 0 and response.content_length is not None and response.content_length <= end
                if not all_was_wanted:
                    raise _ignores_ranges(url)
            return await response.read()

    async def _info(self, url: str) -> dict[str, Any]:
        # This is a GET of one byte and not a HEAD, because a URL that is signed for GET is not valid for HEAD.
        async with self._get(url, "0-0") as response:
            headers = response.headers
            total = re.search(r"/(\d+)$", headers.get("Content-Range", ""))
            is_empty = response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
            size = int(total[1]) if total else 0 if is_empty else response.content_length
            if response.content_type == "text/html" and str(response.url.path).endswith("/"):
                return {"type": "directory"}
            if size is None:
                raise _ignores_ranges(url)
            version = headers.get("ETag") or headers.get("Last-Modified")
            return {"type": "file", "size": size, "etag": version, "contentEncoding": headers.get("Content-Encoding")}

    async def _find(self, url: str, **options: Any) -> Any:
        raise CannotList(f"There is no file at {url}, and a web server lists no folder. Check it, or name each file.")


def _ignores_ranges(url: str) -> StorageError:
    return StorageError(
        f"Cannot read part of {url}: the server ignores Range requests, as `python -m http.server` does. "
        "Download the files, or serve them with one that has ranges, such as nginx."
    )
