"""Describes files of bare numbers without a header. The user gives their type and shape with ``--raw``."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import DType
from zarrloader.errors import UsageError
from zarrloader.sources.dense import Stored
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import MOST_AXES, Contents, Variable
from zarrloader.sources.values import why_unusable

#: With ``--raw``, folders are also searched for files with these endings.
RAW_EXTENSIONS = (".bin", ".dat", ".raw", ".mmap", ".memmap", ".fdt")
RAW_ADVICE = "give their type and the shape of a sample, as in --raw float32,28,28"

_FORM = re.compile(r"([<>=]?[A-Za-z]\w*)((?:,[1-9][0-9]{0,17})*)")


class RawLayout(NamedTuple):
    """The parsed value of ``--raw``."""

    #: The option's value, for messages.
    text: str
    stored: DType
    sample_shape: tuple[int, ...]


def parse_raw(text: object) -> RawLayout:
    problem = UsageError(
        f"--raw cannot be {text!r}. Give a number type and then the shape of one sample, "
        "as in uint16, float32,28,28 or, for big-endian values, '>i2,64'."
    )
    found = _FORM.fullmatch(text.replace(" ", "")) if isinstance(text, str) else None
    if not found:
        raise problem
    try:
        dtype = np.dtype(found[1])
    except (TypeError, ValueError):
        raise problem from None
    shape = tuple(int(length) for length in found[2].split(",")[1:])
    if dtype.kind not in "biufc" or why_unusable(dtype) or len(shape) >= MOST_AXES:
        raise problem
    return RawLayout(found[0], dtype, shape)


def read_header(file: OpenSource, layout: RawLayout) -> Contents:
    sample_bytes = math.prod(layout.sample_shape) * layout.stored.itemsize
    samples, left_over = divmod(file.size, sample_bytes)
    if left_over:
        raise file.unread(
            f"with --raw {layout.text} a sample has {sample_bytes:,} bytes, and its {file.size:,} bytes are not "
            "a whole number of those. Check the type and the shape, and that the file has no header"
        )
    data = Stored(file.whole, 0, (samples, *layout.sample_shape), layout.stored)
    return Contents("raw", [Variable("0", data, field="x", axis=0)])
