"""Checks the paths and URLs that users give, and separates the parts of a URL that must stay secret."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote

from zarrloader.errors import UsageError

Location = str | os.PathLike[str]

WEB_PROTOCOLS = ("http", "https")
#: In these URLs, the text before ``@`` is the container's name and not a login.
_AZURE_PROTOCOLS = ("abfs", "abfss", "az", "adl", "wasb", "wasbs")

_LOGIN = re.compile(r"^\w+://([^/]*)@")
#: Outside http(s), ``?`` is a glob's wildcard, unless ``name=value`` follows it.
_QUERY = re.compile(r"\?(?=[\w-]+=)")
#: Matches a chained fsspec URL. ``::`` alone does not tell, since IPv6 addresses and local file names may have it too.
_CHAINED = re.compile(r"(simple|file|block)?cache::|\w+::\w+(://|::)|\w+://[^\[]*::")


def protocol_of(location: str) -> str:
    """The URL's protocol in lower case, or an empty text for a local path."""
    protocol, mark, _ = location.partition("://")
    return protocol.lower() if mark else ""


def checked(location: Location) -> str:
    """Refuse unsupported URLs, turn a ``file://`` URL into a path, and return anything else unchanged."""
    text = os.fspath(location)
    if protocol_of(text) == "file":
        path = re.sub(r"^file://(localhost(?=/))?", "", text, flags=re.IGNORECASE)
        return path if os.path.lexists(path) else unquote(path)  # people also write file:// before an unquoted path
    if _CHAINED.match(split_query(text)[0]):
        raise UsageError(
            "Chained fsspec URLs, which have `::`, are not supported. Give the last URL alone: "
            "an archive is read as it is, and zl.open(url, cache_dir=...) keeps a cache."
        )
    if split_query(text)[1] and protocol_of(text) not in WEB_PROTOCOLS:
        raise UsageError(
            f"{public(text)} has a query after `?`, which only http(s):// URLs take. "
            "Pass a token with --storage-option, such as sas_token=..."
        )
    return text


def split_query(location: str) -> tuple[str, str]:
    """Split a URL into the part before its query, and the query with its ``?``. A signed URL's secret is its query."""
    protocol = protocol_of(location)
    mark = re.search(r"\?", location) if protocol in WEB_PROTOCOLS else protocol and _QUERY.search(location)
    return (location[: mark.start()], location[mark.start() :]) if mark else (location, "")


def login_of(url: str) -> str:
    """The ``user:password`` of a URL, or an empty text if it has none."""
    found = _LOGIN.match(split_query(url)[0])
    if found is None or (protocol_of(url) in _AZURE_PROTOCOLS and ":" not in found[1]):
        return ""
    return found[1]


def public(location: str) -> str:
    """The location without its login and its query. Only this form may be written to a store or to a message."""
    url, _ = split_query(location)
    login = login_of(url)
    return url.replace(f"{login}@", "", 1) if login else url
