"""Describes NIfTI-1 and NIfTI-2 volumes. nibabel parses the header, and ``Stored`` reads the values.

Each file has two variables: the image, and the affine, which is the matrix that maps voxels to positions in space.
"""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from typing import Any

import numpy as np
from isal import isal_zlib

from zarrloader.arrays import Array
from zarrloader.errors import needs_extra
from zarrloader.sources.attributes import as_shared_json
from zarrloader.sources.dense import InMemory, RecordMember, Stored
from zarrloader.sources.dimensions import Dimension
from zarrloader.sources.encoding import CfEncoding
from zarrloader.sources.extent import MOST_DEFLATE, WINDOW_BITS, Extent, InflateError
from zarrloader.sources.file import OpenSource
from zarrloader.sources.packing.layers import coding_of
from zarrloader.sources.protocol import HEAD_BYTES, Contents, Data, Format, Variable

#: The value of ``Contents.format``, and the names of a file's two variables.
NIFTI, IMAGE, AFFINE = "nifti", "image", "affine"
#: The names of the attributes that we give the affine.
LENGTH_UNIT, SPACE = "length_unit", "space"
#: The axes that the affine places in the world.
SPATIAL_AXES = ("x", "y", "z")
#: ``archives.unwrap`` skips such files, because its pass would inflate each one an extra time. The reader inflates them
#: itself.
GZIPPED_ENDING = ".nii.gz"

_AXES = (*SPATIAL_AXES, "t", "u", "v", "w")
#: For each version: the offset of its signature, the signature, and the length of its header.
_VERSIONS = {1: (344, b"n+1\0", 348), 2: (4, b"n+2\0", 540)}
_CIFTI_INTENTS = range(3000, 3100)
#: nibabel repairs small faults in a header, and would log a line about each without naming the file.
_SILENT_LOGGER = logging.Logger("nibabel", logging.CRITICAL + 1)
#: nibabel raises an error for a fault of this level or higher.
_ERROR_LEVEL = 40


def _unpacked(head: bytes) -> bytes:
    """The first bytes of the NIfTI file, which are inflated if ``head`` is the start of a gzip file."""
    if coding_of(head) == "gzip":
        with suppress(InflateError):
            return isal_zlib.decompressobj(WINDOW_BITS["gzip"]).decompress(head, HEAD_BYTES)
    return head


def _version(head: bytes) -> int | None:
    return next((version for version, (at, magic, _) in _VERSIONS.items() if head.startswith(magic, at)), None)


def _read_header(file: OpenSource) -> Contents:
    with needs_extra("nifti"):
        import nibabel

    start = file.bytes(0, min(file.size, HEAD_BYTES))
    head = _unpacked(start)
    version = _version(head) or 1
    try:
        header_class = nibabel.Nifti1Header if version == 1 else nibabel.Nifti2Header
        header: Any = header_class(head[: _VERSIONS[version][2]], check=False)
        header.check_fix(_SILENT_LOGGER, _ERROR_LEVEL)
        affine, scaling = header.get_best_affine(), _scaling(header)
        values = _values(file, header, is_gzipped=head is not start)
    except (nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError) as error:
        raise file.damaged(f"its NIfTI header is damaged or truncated ({error})") from None
    if header["intent_code"] in _CIFTI_INTENTS:
        raise file.unread("it is a CIFTI file, and not a volume. Load it with nibabel, and give the arrays to zl.write")

    axes = _AXES[: len(values.shape)]
    if colours := values.dtype.names:  # the standard says that colours are never scaled
        values, axes, scaling = RecordMember(values, list(colours)), (*axes, "channel"), {}
    elif scaling and values.dtype.kind == "c":
        raise file.unread("it has scaled complex numbers. Load it with nibabel, and save it as complex64 again")
    variables = [
        Variable(
            IMAGE, values, "main", labelled=tuple(map(Dimension, axes)), encoding=CfEncoding.of(scaling), path=IMAGE
        ),
        Variable(AFFINE, InMemory(affine), "column", path=AFFINE),
    ]
    return Contents(NIFTI, variables, attributes=as_shared_json({IMAGE: scaling, AFFINE: _about_the_affine(header)}))


def _values(file: OpenSource, header: Any, is_gzipped: bool) -> Data:
    shape, stored = header.get_data_shape(), header.get_data_dtype()
    if not 1 <= header["dim"][0] <= len(_AXES) or min(shape) < 1:
        raise file.damaged(f"its NIfTI header is damaged (it gives the dimensions {header['dim'].tolist()})")
    # Some writers leave the offset at 0, and the standard then has the values follow the header.
    offset = max(header.get_data_offset(), header.single_vox_offset)
    size = offset + math.prod(shape) * stored.itemsize
    if not is_gzipped:
        file.require_size(size)
    elif size > MOST_DEFLATE * file.size:
        raise file.damaged(f"it is truncated, or its header claims more than it holds ({size:,} bytes)")
    return Stored(Extent(0, file.size, size, "gzip") if is_gzipped else file.whole, offset, shape, stored, fortran=True)


def _scaling(header: Any) -> dict[str, Any]:
    """The header's slope and intercept as CF attributes, so that ``netcdf.decoding`` applies them.

    They are float64, so the scaled values are too, as in nibabel.
    """
    slope, intercept = header.get_slope_inter()
    if slope is None or (slope, intercept) == (1, 0):
        return {}
    return {"scale_factor": np.float64(slope), "add_offset": np.float64(intercept)}


def _about_the_affine(header: Any) -> dict[str, str]:
    """The unit of length and the name of the space, which an export to NIfTI writes back."""
    unit = {1: "meter", 2: "mm", 3: "micron"}.get(int(header["xyzt_units"]) % 8, "unknown")
    space = header.get_value_label("sform_code" if header["sform_code"] else "qform_code")
    return {name: text for name, text in {LENGTH_UNIT: unit, SPACE: space}.items() if text != "unknown"}


def grid_of(contents: Contents) -> tuple[tuple[int, ...], Array]:
    """The image's sizes along x, y and z, and its affine."""
    image, affine = contents.variables
    assert isinstance(affine.data, InMemory)
    sizes = dict(zip((dimension.name for dimension in image.labelled), image.data.shape))
    return tuple(sizes.get(axis, 1) for axis in SPATIAL_AXES), affine.data.values


FORMAT = Format("NIfTI", (".nii", GZIPPED_ENDING), lambda head: bool(_version(_unpacked(head))), _read_header)
