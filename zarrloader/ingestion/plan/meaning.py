"""What a field's stored numbers and axes stand for, in a form that a store can record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from zarrloader.ingestion.recipe import Axis
from zarrloader.sources.netcdf.encoding import Encoding
from zarrloader.sources.protocol import Variable

_NO_ENCODING = Encoding({})


class Trait(NamedTuple):
    #: Equal for files that may be joined.
    key: str
    shown: str


class SampleAxis(NamedTuple):
    """An axis of one sample."""

    name: str
    #: None where there are none, or where they are times, which differ from file to file.
    coordinates: Trait | None


class Meaning(NamedTuple):
    #: The name of the file that has it.
    origin: str
    packing: Trait
    timing: Trait
    units: str
    #: The dimension that counts the samples, if it has a name.
    along: str
    axes: tuple[SampleAxis, ...]

    @classmethod
    def of(cls, variable: Variable, axis: Axis, origin: str) -> Meaning:
        encoding = variable.encoding or _NO_ENCODING
        along, axes = "", []
        for number, (path, continues, coordinates) in enumerate(variable.dimensions):
            name = path.rpartition("/")[2]
            if number == axis:
                along = name
            elif coordinates is None or continues:
                axes.append(SampleAxis(name, None))
            else:
                axes.append(SampleAxis(name, Trait(coordinates.digest, coordinates.summary)))
        packing = Trait(encoding.packing_key(), encoding.packing())
        timing = Trait(encoding.timing_key(), encoding.timing())
        return cls(origin, packing, timing, "" if timing.key else encoding.units, along, tuple(axes))

    @classmethod
    def from_record(cls, recorded: Mapping[str, Any]) -> Meaning:
        axes = tuple(SampleAxis(name, trait and Trait(*trait)) for name, trait in recorded["axes"])
        traits = Trait(*recorded["packing"]), Trait(*recorded["timing"])
        return cls(recorded["origin"], *traits, recorded["units"], recorded["along"], axes)

    def to_record(self) -> dict[str, Any]:
        return self._asdict()

    def completed_by(self, other: Meaning) -> Meaning:
        """A file that lacks coordinates agrees with any, so later files are held to the first that has them."""
        if not self.axes or (len(self.axes) == len(other.axes) and _known(other) > _known(self)):
            return self._replace(axes=other.axes, origin=other.origin if other.axes else self.origin)
        return self


def _known(meaning: Meaning) -> int:
    return sum(axis.coordinates is not None for axis in meaning.axes)
