"""Named axes, such as NetCDF's dimensions, and digests by which ingest compares the coordinates of two files."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import xxhash

from zarrloader.arrays import TEXT, Array
from zarrloader.sources.encoding import CfEncoding
from zarrloader.sources.values import EXACT_INTEGERS


class CoordinateSummary(NamedTuple):
    """Enough about an axis's coordinates to compare two files. The values themselves would make every header large."""

    digest: str
    #: The digest of the same values in the opposite order, which shows that another file's axis runs backwards.
    reversed_digest: str
    #: A description for messages, such as "3 values from 10 to 30".
    summary: str
    #: For times: the first and the last, in seconds as ``TimeUnits`` counts them.
    period: tuple[float, float] | None = None

    def reversed(self) -> CoordinateSummary:
        return CoordinateSummary(self.reversed_digest, self.digest, f"{self.summary}, reversed")


class Dimension(NamedTuple):
    """One named axis of a variable."""

    #: The name, after the path of its group if it lies in one.
    name: str
    #: Whether the dimension is unlimited or is a time, so that one file continues another along it.
    continues: bool = False
    coordinates: CoordinateSummary | None = None
    #: The names and summaries of the auxiliary coordinates along it, such as the names of stations.
    auxiliary: tuple[tuple[str, CoordinateSummary], ...] = ()

    def reversed(self) -> Dimension:
        auxiliary = tuple((name, each.reversed()) for name, each in self.auxiliary)
        return self._replace(coordinates=self.coordinates and self.coordinates.reversed(), auxiliary=auxiliary)


def summarise(values: Array, encoding: CfEncoding | None) -> CoordinateSummary:
    """Summarise one or more coordinates. Equal coordinates get equal digests, however their files encode them."""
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
    """Whether the values are integers so large that float64 could make two of them equal."""
    if values.dtype.kind not in "iu" or (encoding and encoding.is_time):
        return False
    return max(int(values.max()), -int(values.min())) > EXACT_INTEGERS


def _shown(number: float) -> str:
    """Format a number for a message. A whole number may be an identifier, so it keeps all its digits."""
    is_identifier = abs(number) <= EXACT_INTEGERS and number == round(number)
    return f"{number:.0f}" if is_identifier else f"{number:.7g}"


def _unpacked(values: Array, encoding: CfEncoding | None) -> Array:
    attributes = encoding.attributes if encoding else {}
    scale = np.ravel(attributes.get("scale_factor", 1))[0]
    offset = np.ravel(attributes.get("add_offset", 0))[0]
    return values.real.astype(np.float64) * scale + offset  # adding also turns -0.0 into 0.0


def comparable(values: Array, encoding: CfEncoding | None) -> Array:
    """Convert stored coordinates to numbers that do not depend on the file's encoding. Times become seconds."""
    numbers = _unpacked(values, encoding)
    if encoding and (clock := encoding.clock):
        return np.round(numbers * clock.step + clock.origin, 3)
    if (numbers == np.round(numbers)).all():  # these may be identifiers, and float32 could make two equal
        return numbers
    return numbers.astype(np.float32)  # one file may have a grid in float32, and the next in float64
