"""A named axis, and what is remembered of the coordinates along it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import xxhash

from zarrloader.arrays import TEXT, Array
from zarrloader.sources.netcdf.encoding import Encoding


class Coordinates(NamedTuple):
    """Enough to compare two files. The values themselves would make every header large."""

    digest: str
    reversed_digest: str
    #: For people, such as "3 values from 10 to 30".
    summary: str


class Dimension(NamedTuple):
    #: With its group's path, where it has one.
    name: str
    #: Whether it is unlimited or a time, so that files continue one another along it.
    continues: bool = False
    coordinates: Coordinates | None = None

    def reversed(self) -> Dimension:
        if self.coordinates is None:
            return self
        digest, reversed_digest, summary = self.coordinates
        return self._replace(coordinates=Coordinates(reversed_digest, digest, f"{summary}, reversed"))


def summarise(values: Array, encoding: Encoding | None) -> Coordinates:
    """Of at least one value. Files that only write the same coordinates differently get the same digests."""
    if values.dtype == TEXT:
        texts = [str(value) for value in values.tolist()]
        forwards, backwards = ("\0".join(order).encode() for order in (texts, texts[::-1]))
        ends = texts[0], texts[-1]
    else:
        with np.errstate(all="ignore"):
            numbers = _unpacked(values, encoding)
            comparable = _comparable(numbers, encoding)
        forwards, backwards = comparable.tobytes(), comparable[::-1].tobytes()
        ends = f"{numbers[0]:.7g}", f"{numbers[-1]:.7g}"
    units = f" {encoding.units}" if encoding and encoding.is_time else ""
    summary = f"{len(values):,} values from {ends[0]} to {ends[1]}{units}"
    return Coordinates(xxhash.xxh3_64_hexdigest(forwards), xxhash.xxh3_64_hexdigest(backwards), summary)


def _unpacked(values: Array, encoding: Encoding | None) -> Array:
    attributes = encoding.attributes if encoding else {}
    scale = np.ravel(attributes.get("scale_factor", 1))[0]
    offset = np.ravel(attributes.get("add_offset", 0))[0]
    return values.real.astype(np.float64) * scale + offset  # adding also turns -0.0 into 0.0


def _comparable(numbers: Array, encoding: Encoding | None) -> Array:
    if encoding and (clock := encoding.clock):
        return np.round(numbers * clock.step + clock.origin, 3)
    if (numbers == np.round(numbers)).all():  # identifiers, which float32 could merge
        return numbers
    return numbers.astype(np.float32)  # one file has a grid in float32, and the next in float64
