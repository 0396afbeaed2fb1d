"""NumPy's ``.npz``, stored or deflated, and SciPy's sparse matrices in it."""

from __future__ import annotations

import struct
import zipfile

import numpy as np

from zarrloader.sources.dense import Inline, read_small
from zarrloader.sources.file import MOST_DEFLATE, Extent, OpenSource
from zarrloader.sources.npy import PICKLED, read_array, variables_of
from zarrloader.sources.protocol import MOST_VARIABLES, Contents, Data, Skipped, Variable
from zarrloader.sources.sparse import Compressed, Coordinates, read_shape

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")


def _extent(file: OpenSource, member: zipfile.ZipInfo) -> Extent:
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise file.damaged(f"{member.filename} is encrypted, or compressed in a way that NumPy never writes")
    magic, name_size, extra_size = struct.unpack("<4s22xHH", file.bytes(member.header_offset, 30))
    name = file.bytes(member.header_offset + 30, name_size).decode("utf-8" if member.flag_bits & 0x800 else "cp437")
    start = member.header_offset + 30 + name_size + extra_size
    deflated = member.compress_type == zipfile.ZIP_DEFLATED
    most = member.compress_size * (MOST_DEFLATE if deflated else 1)
    if (magic, name) != (MAGICS[0], member.orig_filename):
        raise file.damaged(f"its directory does not match the entry {member.filename}")
    if start + member.compress_size > file.size or member.file_size > most:
        raise file.damaged(f"{member.filename} claims more bytes than the file holds")
    return Extent(start, member.compress_size, member.file_size, "deflate" if deflated else "plain", member.CRC)


def inspect(file: OpenSource) -> Contents:
    contents = Contents("npz")
    with zipfile.ZipFile(file.file_object()) as archive:
        entries = [member for member in archive.infolist() if not member.is_dir()]
    if len(entries) > MOST_VARIABLES:
        raise file.damaged(f"it holds more than the limit of {MOST_VARIABLES:,} arrays")
    arrays: dict[str, Data] = {}
    for member in entries:
        name, extent = member.filename.removesuffix(".npy"), _extent(file, member)
        if name == member.filename or name.startswith("__MACOSX/"):
            contents.skipped.append(Skipped(name, "it is not a NumPy array"))
            continue
        array, end = read_array(file, extent, 0)
        if array is None:
            contents.skipped.append(Skipped(name, PICKLED))
        elif end != extent.size or name in arrays:
            raise file.damaged(f"{member.filename} is there twice, or holds more than its header says")
        else:
            arrays[name] = array
    if {"format", "shape", "data"} <= arrays.keys() and not arrays["format"].shape:
        return Contents("scipy-npz", [Variable("data", _sparse(file, arrays), field="x")])
    for name, data in arrays.items():
        contents.variables += variables_of(name, data, bare=len(arrays) == 1)
    return contents


def _sparse(file: OpenSource, arrays: dict[str, Data]) -> Data:
    import scipy.sparse

    def small(name: str) -> np.ndarray:
        return read_small(file, arrays[name], f"the sparse matrix's {name}")

    form, shape = small("format").item(), read_shape(file, arrays["shape"])
    if form in ("csr", "csc"):
        return Compressed(file, shape, int(form == "csc"), arrays["data"], arrays["indices"], arrays["indptr"])
    if form == "coo" and "row" in arrays:
        return Coordinates(file, shape, arrays["data"], arrays["row"], arrays["col"])
    if form == "coo":
        return Coordinates(file, shape, arrays["data"], *map(Inline, small("coords")[:2]))
    if form == "bsr":
        matrix = scipy.sparse.bsr_array((small("data"), small("indices"), small("indptr")), shape)
        matrix.check_format()
    elif form == "dia":
        matrix = scipy.sparse.dia_array((small("data"), small("offsets")), shape)
    else:
        raise file.damaged(f"its sparse format {form!r} is unknown")
    entries = matrix.tocoo()
    return Coordinates(file, shape, Inline(entries.data), Inline(entries.row), Inline(entries.col))
