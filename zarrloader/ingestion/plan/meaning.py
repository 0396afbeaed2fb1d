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


class Coordinate(NamedTuple):
    """Of an axis of one sample: the dimension's own, which has its name, or an auxiliary one."""

    dimension: str
    name: str
    values: Trait


class Meaning(NamedTuple):
    #: The name of the file that has it.
    origin: str
    packing: Trait
    timing: Trait
    units: str
    #: The dimension that counts the samples, if it has a name.
    along: str
    axes: tuple[SampleAxis, ...]
    auxiliary: tuple[Coordinate, ...] = ()

    @classmethod
    def of(cls, variable: Variable, axis: Axis, origin: str) -> Meaning:
        encoding = variable.encoding or _NO_ENCODING
        along, axes, auxiliary = "", [], []
        for number, (path, continues, coordinates, further) in enumerate(variable.dimensions):
            name = path.rpartition("/")[2]
            if number == axis:
                along = name
                continue
            auxiliary += [Coordinate(name, own, Trait(each.digest, each.summary)) for own, each in further]
            if coordinates is None or continues:
                axes.append(SampleAxis(name, None))
            else:
                axes.append(SampleAxis(name, Trait(coordinates.digest, coordinates.summary)))
        packing = Trait(encoding.packing_key(), encoding.packing())
        timing = Trait(encoding.timing_key(), encoding.timing())
        units = "" if timing.key else encoding.units
        return cls(origin, packing, timing, units, along, tuple(axes), tuple(auxiliary))

    @classmethod
    def from_record(cls, recorded: Mapping[str, Any]) -> Meaning:
        axes = tuple(SampleAxis(name, trait and Trait(*trait)) for name, trait in recorded["axes"])
        traits = Trait(*recorded["packing"]), Trait(*recorded["timing"])
        auxiliary = tuple(Coordinate(axis, name, Trait(*trait)) for axis, name, trait in recorded.get("auxiliary", ()))
        return cls(recorded["origin"], *traits, recorded["units"], recorded["along"], axes, auxiliary)

    def to_record(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value or key != "auxiliary"}

    @property
    def named(self) -> list[tuple[str, str]]:
        """The dimension and the name of each coordinate that it has."""
        own = [(axis.name, axis.name) for axis in self.axes if axis.coordinates]
        return own + [(each.dimension, each.name) for each in self.auxiliary]

    def differences(self, other: Meaning) -> list[tuple[Coordinate, Trait]]:
        """The other's coordinates that differ, each with the values that it has here."""
        pairs = [
            (Coordinate(new.name, new.name, new.coordinates), old.coordinates)
            for old, new in zip(self.axes, other.axes)
            if old.coordinates and new.coordinates
        ]
        ours = {each.name: each.values for each in self.auxiliary}
        pairs += [(each, ours[each.name]) for each in other.auxiliary if each.name in ours]
        return [(new, old) for new, old in pairs if new.values.key != old.key]

    def completed_by(self, other: Meaning) -> Meaning:
        """A file that lacks coordinates agrees with any, so later files are held to the first that has them."""
        known = {each.name for each in self.auxiliary}
        completed = self._replace(auxiliary=(*self.auxiliary, *(c for c in other.auxiliary if c.name not in known)))
        if not self.axes or (len(self.axes) == len(other.axes) and _known(other) > _known(self)):
            return completed._replace(axes=other.axes, origin=other.origin if other.axes else self.origin)
        return completed


def _known(meaning: Meaning) -> int:
    return sum(axis.coordinates is not None for axis in meaning.axes)
