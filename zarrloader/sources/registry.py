"""Chooses the format of a file from its first bytes, and has that format read the header.

``read_contents`` is the way into this package: ``ingestion.discover`` calls it once for each source.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache

from zarrloader.errors import DamagedSource
from zarrloader.sources import hdf5_signature, nifti, raw, tenx_mtx, unread, whole_files
from zarrloader.sources.edf import header as edf
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.matlab import version4, version5
from zarrloader.sources.netcdf import classic
from zarrloader.sources.numpy import npy, npz
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.plugins import installed_plugins
from zarrloader.sources.protocol import HEAD_BYTES, MOST_VARIABLES, Contents, Format, Skipped
from zarrloader.sources.values import why_unusable


def _read_hdf5(file: OpenSource) -> Contents:
    from zarrloader.sources.hdf5.conventions import read_header  # h5py is slow to import, and most files do not need it

    return read_header(file)


_HDF5 = Format("HDF5", hdf5_signature.EXTENSIONS, hdf5_signature.recognises, _read_hdf5)
#: The first format that recognises a file reads it. MATLAB 4 has no signature, so it comes last.
BUILT_IN: tuple[Format, ...] = (
    npy.FORMAT,
    npz.FORMAT,
    version5.FORMAT,
    _HDF5,
    classic.FORMAT,
    edf.FORMAT,
    nifti.FORMAT,
    version4.FORMAT,
)


@cache
def extensions() -> tuple[str, ...]:
    """The endings of the array files that a folder is searched for. A file that the user names may have any ending."""
    formats = [*BUILT_IN, *(plugin.format for plugin in installed_plugins())]
    listed = [extension for format in formats for extension in format.extensions]
    return tuple(dict.fromkeys(listed))


@dataclass(frozen=True)
class HeaderOptions:
    """The options of an ingest that affect how headers are read."""

    #: The value of ``--raw``, for a file that turns out to have no header.
    layout: raw.RawLayout | None = None
    #: Reads a table's header, or returns None for any other file. It gets the file, the file's first bytes, and whether
    #: the file's name may decide. It is passed in because ``tables`` imports this package.
    read_table: Callable[[OpenSource, bytes, bool], Contents | None] | None = None
    #: For some endings, how to read such a file as a single value.
    read_whole: Mapping[str, whole_files.ReadAs] = field(default_factory=dict)
    #: Whether images and sounds are decoded now, which finds damage before anything is planned.
    thorough: bool = False


def read_contents(source: Source, options: HeaderOptions | None = None) -> Contents:
    """Read what a source holds from its header. Raises ``DamagedSource`` if the source cannot be read.

    The source must have been through ``archives.unwrap.unwrapped``.
    """
    with closing(OpenSource(source)) as file, file.reporting_damage():
        contents = _read_store(file) if source.is_store else _read_header(file, options or HeaderOptions())
        if len(contents.variables) > MOST_VARIABLES:
            raise file.unread(
                f"it holds more than the limit of {MOST_VARIABLES:,} variables. Save them in several files"
            )
    return _skip_unusable(contents)


def _read_store(file: OpenSource) -> Contents:
    from zarrloader.sources.zarr.header import read_header  # zarr takes half a second to import

    return read_header(file)


def _read_header(file: OpenSource, options: HeaderOptions) -> Contents:
    """Try the formats from the surest to the vaguest: those with a signature, plugins, media, text tables and --raw."""
    if options.read_whole and (how := options.read_whole.get(whole_files.ending_of(file.source.url))):
        return whole_files.read_as(file, how)
    layout = options.layout
    head = file.bytes(0, min(file.size, HEAD_BYTES))
    if not head:
        raise file.damaged("it is empty")
    if file.source.partners:
        return tenx_mtx.read_header(file)
    # A workbook is a zip archive, as an .npz file is.
    if head.startswith(b"PK") and options.read_table and (table := options.read_table(file, head, False)):
        return table
    for format in BUILT_IN:
        if format.recognises(head):
            if format is not version4.FORMAT or _is_named_as_matlab(file):
                return format.read_header(file)
            # Bare numbers can look like MATLAB 4 by chance.
            if layout is None:
                with suppress(DamagedSource), file.reporting_damage():
                    return format.read_header(file)
    # Plugins are asked last, so that installing one never changes how a file of ours is read.
    for plugin in installed_plugins():
        if plugin.recognises(head):
            return plugin.read_header(file)
    if hdf5_signature.follows_large_user_block(file):
        return _read_hdf5(file)
    known = unread.by_signature(head)
    could_be_anything = known is None or known.weak
    may_guess = could_be_anything and layout is None
    if may_guess and whole_files.is_media(file, head):
        return whole_files.read_media(file, head, options.thorough)
    if options.read_table and (table := options.read_table(file, head, may_guess)):
        return table
    if could_be_anything and layout is not None:
        return raw.read_header(file, layout)
    if could_be_anything and file.source.url.lower().endswith(nifti.FORMAT.extensions):
        raise file.damaged("it has no NIfTI header, so it is truncated or damaged")
    raise file.unread(_why_unread(file, known))


def _is_named_as_matlab(file: OpenSource) -> bool:
    return without_compression(file.source.url.lower()).endswith(version4.FORMAT.extensions)


def _why_unread(file: OpenSource, by_signature: unread.UnreadFormat | None) -> str:
    """Say what an unrecognised file is, if its signature or its name tells, and what the user can do."""
    by_name = unread.by_name(file.source.url)
    if by_signature and by_signature.weak and by_signature is not by_name:
        return f"{by_signature.cause}. If it only begins like one, and is bare numbers, {raw.RAW_ADVICE}"
    if known := by_signature or by_name:
        return known.cause
    names = ["NumPy", "MATLAB", "HDF5", "NetCDF4", "loom", "h5ad", "image", "audio", "EDF", "NIfTI", "Parquet", "Arrow"]
    names += [plugin.format.name for plugin in installed_plugins()]
    return (
        f"it is not a {', '.join(names[:-1])} or {names[-1]} file. "
        f"If it holds numbers without a header, as numpy.memmap and tofile write them, {raw.RAW_ADVICE}"
    )


def _skip_unusable(contents: Contents) -> Contents:
    """Move the variables whose type no field can have to ``skipped``."""
    usable, skipped = [], []
    for variable in contents.variables:
        reason = why_unusable(variable.data.dtype)
        if reason:
            skipped.append(Skipped(variable.name, reason))
        else:
            usable.append(variable)
    if not skipped:
        return contents
    return replace(contents, variables=usable, skipped=[*contents.skipped, *skipped])
