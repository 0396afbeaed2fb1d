"""Describes NumPy's ``.npz`` files, which are zip archives of ``.npy`` files that may be deflated."""

from __future__ import annotations

import zipfile
from itertools import chain

from zarrloader.sources.archives.zips import EMPTY_ARCHIVE_MAGIC, ENCRYPTED, ENTRY_HEADER, ENTRY_MAGIC, UTF8_NAME
from zarrloader.sources.dense import variables_of
from zarrloader.sources.extent import MOST_DEFLATE, Extent
from zarrloader.sources.file import OpenSource
from zarrloader.sources.file_object import FileObject
from zarrloader.sources.numpy import scipy_sparse
from zarrloader.sources.numpy.npy import read_array
from zarrloader.sources.numpy.pickled import Pickled
from zarrloader.sources.protocol import MOST_VARIABLES, Contents, Data, Format, Skipped, Variable
from zarrloader.sources.unread import TORCH, by_name


def _recognises(head: bytes) -> bool:
    return head.startswith((ENTRY_MAGIC, EMPTY_ARCHIVE_MAGIC))


def _read_header(file: OpenSource) -> Contents:
    arrays, skipped = _read_arrays(file)
    if scipy_sparse.is_matrix(arrays):
        matrix = Variable("data", scipy_sparse.read_matrix(file, arrays), field="x")
        others = (variables_of(name, data) for name, data in arrays.items() if name not in scipy_sparse.NAMES)
        return Contents("scipy-npz", [matrix, *chain.from_iterable(others)], skipped)
    variables = []
    for name, data in arrays.items():
        variables += variables_of(name, data, bare=len(arrays) == 1)
    return Contents("npz", variables, skipped)


def _read_arrays(file: OpenSource) -> tuple[dict[str, Data], list[Skipped]]:
    with zipfile.ZipFile(FileObject(file)) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    _refuse_other_zips(file, [entry.filename for entry in entries])
    if len(entries) > MOST_VARIABLES:
        raise file.unread(f"it holds more than the limit of {MOST_VARIABLES:,} arrays. Save them in several files")
    arrays: dict[str, Data] = {}
    skipped = []
    for entry in entries:
        extent = _extent(file, entry)
        name = entry.filename.removesuffix(".npy")
        if not entry.filename.endswith(".npy") or name.startswith("__MACOSX/"):
            skipped.append(Skipped(name, "it is not a NumPy array"))
            continue
        array, end = read_array(file, extent, 0)
        if isinstance(array, Pickled):
            skipped.append(array.skipped(name, extent.size - end))
        elif name in arrays:
            raise file.unread(f"{entry.filename} was added to it twice. Save the arrays again with numpy.savez")
        elif end != extent.size:
            raise file.damaged(f"{entry.filename} holds more than its header says")
        else:
            arrays[name] = array
    return arrays, skipped


def _refuse_other_zips(file: OpenSource, names: list[str]) -> None:
    """Many other formats are zip archives too. Refuse one of those by its own name, if that is known."""
    if not names or any(name.endswith(".npy") for name in names):
        return
    if any(name.endswith("/data.pkl") for name in names):
        raise file.unread(TORCH.cause)
    if known := by_name(file.source.url):
        raise file.unread(known.cause)
    raise file.unread(
        "it is a zip archive without NumPy arrays. To have it read like a folder, let its name end in .zip, "
        "and keep it out of other archives"
    )


def _extent(file: OpenSource, entry: zipfile.ZipInfo) -> Extent:
    """Find an entry's data. The zip directory gives only the position of the header that comes before the data."""
    if entry.flag_bits & ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise file.unread(
            f"{entry.filename} is encrypted, or compressed in a way that NumPy never writes. Unpack the file as a zip, "
            "and ingest its arrays"
        )
    magic, name_size, extra_size = ENTRY_HEADER.unpack(file.bytes(entry.header_offset, ENTRY_HEADER.size))
    name_start = entry.header_offset + ENTRY_HEADER.size
    encoding = "utf-8" if entry.flag_bits & UTF8_NAME else "cp437"
    name = file.bytes(name_start, name_size).decode(encoding)
    if magic != ENTRY_MAGIC or name != entry.orig_filename:
        raise file.damaged(f"its directory does not match the entry {entry.filename}")

    start = name_start + name_size + extra_size
    deflated = entry.compress_type == zipfile.ZIP_DEFLATED
    most_size = entry.compress_size * MOST_DEFLATE if deflated else entry.compress_size
    if start + entry.compress_size > file.size or entry.file_size > most_size:
        raise file.damaged(f"{entry.filename} claims more bytes than the file holds")
    return Extent(start, entry.compress_size, entry.file_size, "deflate" if deflated else "plain", entry.CRC)


FORMAT = Format("NumPy archive", (".npz",), _recognises, _read_header)
