"""The formats that can be read: tell a file's from its content, and read its header."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from functools import cache

from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.hdf5 import signature as hdf5
from zarrloader.sources.matlab import version4, version5
from zarrloader.sources.netcdf import classic
from zarrloader.sources.numpy import npy, npz
from zarrloader.sources.plugins import installed_plugins
from zarrloader.sources.protocol import HEAD_BYTES, MOST_VARIABLES, Contents, Format, Skipped
from zarrloader.sources.values import unusable

#: The first that recognises a file reads it. MATLAB 4 has no signature, so it comes last.
BUILT_IN: tuple[Format, ...] = (npy.FORMAT, npz.FORMAT, version5.FORMAT, hdf5.FORMAT, classic.FORMAT, version4.FORMAT)

#: What to say of a file that no format reads, by how it begins.
_KNOWN_BUT_UNREAD = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    b"\x80": "it looks like a Python pickle, which is never loaded. Save the arrays with numpy.save",
}


@cache
def extensions() -> tuple[str, ...]:
    """Only these are looked at in a folder. A file that is named outright may be called anything."""
    formats = [*BUILT_IN, *(plugin.format for plugin in installed_plugins())]
    listed = [extension for format in formats for extension in format.extensions]
    return tuple(dict.fromkeys(listed))


def read_contents(source: Source) -> Contents:
    """What a source holds, from its header. Raises ``DamagedSource`` if it cannot be read."""
    with closing(OpenSource(source)) as file, file.explained():
        contents = _read_header(file)
        if len(contents.variables) > MOST_VARIABLES:
            raise file.damaged(f"it holds more than the limit of {MOST_VARIABLES:,} variables")
    return _skip_unusable(contents)


def _read_header(file: OpenSource) -> Contents:
    head = file.bytes(0, min(file.size, HEAD_BYTES))
    if not head:
        raise file.damaged("it is empty")
    for format in BUILT_IN:
        if format.recognises(head):
            return format.read_header(file)
    # Plugins are asked last, so that installing one never changes how a file of ours is read.
    for plugin in installed_plugins():
        if plugin.recognises(head):
            return plugin.read_header(file)
    if hdf5.follows_large_user_block(file):
        return hdf5.FORMAT.read_header(file)
    raise file.damaged(_why_unread(head))


def _why_unread(head: bytes) -> str:
    for start, cause in _KNOWN_BUT_UNREAD.items():
        if head.startswith(start):
            return cause
    names = ["NumPy", "MATLAB", "HDF5", "NetCDF4", "loom", "h5ad"]
    names += [plugin.format.name for plugin in installed_plugins()]
    return f"it is truncated, or not a {', '.join(names[:-1])} or {names[-1]} file"


def _skip_unusable(contents: Contents) -> Contents:
    """Move the variables whose type no field can have to ``skipped``."""
    usable, skipped = [], []
    for variable in contents.variables:
        reason = unusable(variable.data.dtype)
        if reason:
            skipped.append(Skipped(variable.name, reason))
        else:
            usable.append(variable)
    if not skipped:
        return contents
    return replace(contents, variables=usable, skipped=[*contents.skipped, *skipped])
