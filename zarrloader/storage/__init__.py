"""Reads and writes bytes in local folders, in buckets and on web servers, all behind the interface ``Storage``.

This package knows nothing of rows or fields. ``store`` builds repositories on it, and ``sources`` reads input files
through it.
"""

import os
from collections.abc import Mapping
from typing import Any

from zarrloader.storage.base import ByteReader, ObjectInfo, Storage
from zarrloader.storage.local import LocalStorage
from zarrloader.storage.locations import Location, checked

__all__ = ["ObjectInfo", "Location", "ByteReader", "Storage", "open_storage"]


def open_storage(location: Location, options: Mapping[str, Any] | None = None) -> Storage:
    """The storage rooted at a path or URL. Nothing is touched until it is used."""
    path = checked(location)
    if "://" in path:
        from zarrloader.storage.remote import RemoteStorage  # its libraries are slow to import

        return RemoteStorage(path, dict(options or {}))
    return LocalStorage(os.path.abspath(os.path.expanduser(path)))
