"""Writes output files that the user names, such as reports, without replacing a file that we did not write."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Callable, Mapping

from zarrloader.errors import StorageError
from zarrloader.storage.local import LocalStorage

#: The mark that shows a file to be ours lies within this many bytes of its beginning.
_MARKED_BYTES = 4096
NOTHING_WRITTEN = "so nothing was written. Name another file, or replace it with force=True (--force)."
HOLDS_SOMETHING_ELSE = f"exists and holds something else, {NOTHING_WRITTEN}"


def write_outputs(files: Mapping[str, bytes], force: bool, has_mark: Callable[[bytes], bool] = lambda _: False) -> None:
    """Write all the files, or none if an existing file is in the way.

    An existing file may be replaced if ``force`` is set, if it has the same bytes, or if ``has_mark`` recognises its
    first bytes.
    """
    paths = {name: pathlib.Path(os.path.abspath(os.path.expanduser(name))) for name in files}
    for name, path in paths.items():
        if cause := _obstacle(path, files[name], force, has_mark):
            raise StorageError(f"{name} {cause}")
    for name, path in paths.items():
        LocalStorage(str(path.parent)).write(path.name, files[name])


def obstacle_at(path: str | pathlib.Path, force: bool) -> str | None:
    """Why the thing at a path must not be replaced, whatever its content is. None if there is no such reason."""
    path = pathlib.Path(path)
    if not os.path.lexists(path):
        return None
    if path.exists() and not path.is_file():
        return "is a folder or a device. Name a file."
    parts = path.resolve().parents
    if len(parts) > 2 and parts[1].name == "manifests" and (parts[2] / "zarr.json").exists():
        return "is a committed version inside a repository. Name a file elsewhere."
    return f"is a symbolic link, {NOTHING_WRITTEN}" if path.is_symlink() and not force else None


def _obstacle(path: pathlib.Path, data: bytes, force: bool, has_mark: Callable[[bytes], bool]) -> str | None:
    if (cause := obstacle_at(path, force)) or force or not path.exists():
        return cause
    try:
        with path.open("rb") as file:
            old = file.read(max(_MARKED_BYTES, len(data) + 1))
    except OSError as error:
        return f"cannot be read ({error.strerror}), {NOTHING_WRITTEN}"
    return None if old == data or has_mark(old[:_MARKED_BYTES]) else HOLDS_SOMETHING_ELSE
