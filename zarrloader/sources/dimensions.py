"""A named axis, and what is remembered of the coordinates along it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import xxhash

from zarrloader.arrays import TEXT, Array
from zarrloader.sources.encoding import CfEncoding

_LARGEST_EXACT_INTEGER = 2**53


class CoordinateSummary(NamedTuple):
    """Enough to compare two files. The values themselves would make every header large."""

    digest: str
    reversed_digest: str
    #: For people, such as "3 values from 10 to 30".
    summary: str
    #: The first and the last of times, in the seconds of a ``Clock``.
    period: tuple[float, float] | None = None

    def reversed(self) -> CoordinateSummary:
        return CoordinateSummary(self.reversed_digest, self.digest, f"{self.summary}, reversed")


class Dimension(NamedTuple):
    #: With its group's path, where it has one.
    name: str
    #: Whether it is unlimited or a time, so that files continue one another along it.
    continues: bool = False
    coordinates: CoordinateSummary | None = None
    #: The further coordinates along it, with their names.
    auxiliary: tuple[tuple[str, CoordinateSummary], ...] = ()

    def reversed(self) -> Dimension:
        auxiliary = tuple((name, each.reversed()) for name, each in self.auxiliary)
        return self._replace(coordinates=self.coordinates and self.coordinates.reversed(), auxiliary=auxiliary)


def summarise(values: Array, encoding: CfEncoding | None) -> CoordinateSummary:
    """Of at least one value. Files that only write the same coordinates differently get the same digests."""
    period = None
    if values.dtype == TEXT or _are_long_identifiers(values, encoding):
        texts = [str(value) for value in values.tolist()]
        forwards, backwards = ("\0".join(order).encode() for order in (texts, texts[::-1]))
        ends = texts[0], texts[-1]
    else:
        with np.errstate(all="ignore"):
            numbers, compared = _unpacked(values, encoding), comparable(values, encoding)
        forwards, backwards = compared.tobytes(), compared[::-1].tobytes()
        ends = _shown(numbers[0]), _shown(numbers[-1])
        if encoding and encoding.clock:
            period = float(compared[0]), float(compared[-1])
    units = f" {encoding.units}" if encoding and encoding.is_time else ""
    span = ends[0] if len(values) == 1 else f"{len(values):,} values from {ends[0]} to {ends[1]}"
    return CoordinateSummary(
        xxhash.xxh3_64_hexdigest(forwards), xxhash.xxh3_64_hexdigest(backwards), span + units, period
    )


def _are_long_identifiers(values: Array, encoding: CfEncoding | None) -> bool:
    """Whether they are integers that float64 could merge."""
    if values.dtype.kind not in "iu" or (encoding and encoding.is_time):
        return False
    return max(int(values.max()), -int(values.min())) > _LARGEST_EXACT_INTEGER


def _shown(number: float) -> str:
    """Identifiers have all their digits."""
    is_identifier = abs(number) <= _LARGEST_EXACT_INTEGER and number == round(number)
    return f"{number:.0f}" if is_identifier else f"{number:.7g}"


def _unpacked(values: Array, encoding: CfEncoding | None) -> Array:
    attributes = encoding.attributes if encoding else {}
    scale = np.ravel(attributes.get("scale_factor", 1))[0]
    offset = np.ravel(attributes.get("add_offset", 0))[0]
    return values.real.astype(np.float64) * scale + offset  # adding also turns -0.0 into 0.0


def comparable(values: Array, encoding: CfEncoding | None) -> Array:
    """Stored numbers in a form that does not depend on the file. Times are in the seconds of a ``Clock``."""
    numbers = _unpacked(values, encoding)
    if encoding and (clock := encoding.clock):
        return np.round(numbers * clock.step + clock.origin, 3)
    if (numbers == np.round(numbers)).all():  # identifiers, which float32 could merge
        return numbers
    return numbers.astype(np.float32)  # one file has a grid in float32, and the next in float64
