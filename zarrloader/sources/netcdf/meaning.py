"""What a field's stored numbers and axes stand for, in a form that a store can record."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zarrloader.arrays import TEXT
from zarrloader.sources.encoding import CfEncoding
from zarrloader.sources.protocol import Variable

_NO_ENCODING = CfEncoding({})
#: Data sets from different centres give these names to the same dimension.
_USUAL_NAMES = {"latitude": "lat", "longitude": "lon", "valid_time": "time", "lev": "level", "pressure_level": "level"}


class ComparedValue(NamedTuple):
    #: Equal for files that may be joined.
    key: str
    shown: str


class AxisMeaning(NamedTuple):
    """An axis of one sample."""

    name: str
    #: None where there are none, or where they are times, which differ from file to file.
    coordinates: ComparedValue | None


class Coordinate(NamedTuple):
    """Of an axis of one sample: the dimension's own, which has its name, or an auxiliary one."""

    dimension: str
    name: str
    values: ComparedValue


class Meaning(NamedTuple):
    #: The name of the file that has it.
    origin: str
    packing: ComparedValue
    timing: ComparedValue
    units: str
    #: The dimension that counts the samples, if it has a name.
    along: str
    axes: tuple[AxisMeaning, ...]
    auxiliary: tuple[Coordinate, ...] = ()

    @classmethod
    def of(cls, variable: Variable, axis: int | None, origin: str) -> Meaning:
        encoding = variable.encoding or _NO_ENCODING
        along, axes, auxiliary = "", [], []
        for number, (path, continues, coordinates, further) in enumerate(variable.named_axes):
            name = path.rpartition("/")[2]
            if number == axis:
                along = name
                continue
            auxiliary += [Coordinate(name, own, ComparedValue(each.digest, each.summary)) for own, each in further]
            if coordinates is None or continues:
                axes.append(AxisMeaning(name, None))
            else:
                axes.append(AxisMeaning(name, ComparedValue(coordinates.digest, coordinates.summary)))
        packing = ComparedValue(encoding.packing_key(), encoding.packing())
        timing = ComparedValue(encoding.timing_key(), encoding.timing())
        units = "" if timing.key else encoding.units
        return cls(origin, packing, timing, units, along, tuple(axes), tuple(auxiliary))

    @classmethod
    def from_record(cls, recorded: Mapping[str, Any]) -> Meaning:
        axes = tuple(AxisMeaning(name, trait and ComparedValue(*trait)) for name, trait in recorded["axes"])
        traits = ComparedValue(*recorded["packing"]), ComparedValue(*recorded["timing"])
        auxiliary = tuple(
            Coordinate(axis, name, ComparedValue(*trait)) for axis, name, trait in recorded.get("auxiliary", ())
        )
        return cls(recorded["origin"], *traits, recorded["units"], recorded["along"], axes, auxiliary)

    def to_record(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value or key != "auxiliary"}

    @property
    def named(self) -> list[tuple[str, str]]:
        """The dimension and the name of each coordinate that it has."""
        own = [(axis.name, axis.name) for axis in self.axes if axis.coordinates]
        return own + [(each.dimension, each.name) for each in self.auxiliary]

    @property
    def dimensions(self) -> list[str]:
        """The names of the sample axis and of a sample's axes. An axis without a name has an empty one."""
        return [self.along, *(axis.name for axis in self.axes)]

    def has_moved_dimensions(self, other: Meaning) -> bool:
        ours, theirs = self.dimensions, other.dimensions
        return len(ours) == len(theirs) and any(old != new and new and new in ours for old, new in zip(ours, theirs))

    def differences(self, other: Meaning) -> list[tuple[Coordinate, ComparedValue]]:
        """The other's coordinates that differ, each with the values that it has here."""
        pairs = [
            (Coordinate(new.name, new.name, new.coordinates), old.coordinates)
            for old, new in zip(self.axes, other.axes)
            if old.coordinates and new.coordinates
        ]
        ours = {each.name: each.values for each in self.auxiliary}
        pairs += [(each, ours[each.name]) for each in other.auxiliary if each.name in ours]
        return [(new, old) for new, old in pairs if new.values.key != old.key]

    def differences_in_place(
        self, other: Meaning, in_file: Sequence[Variable], stored: Sequence[Variable]
    ) -> list[tuple[Coordinate, ComparedValue]]:
        """The differences that leave it unknown where the other's values lie.

        ``in_file`` are all the variables of the other's file, and ``stored`` are those that every row keeps.
        """
        kept, differing = set(map(coordinate_name, stored)), self.differences(other)
        located = {new.dimension for new, _ in differing if new.name in kept}
        # A station that keeps its name is the same one, though it may have been moved or measured again.
        texts = {coordinate_name(variable) for variable in in_file if variable.data.dtype == TEXT}
        agreeing = texts.intersection(name for _, name in self.named) - {new.name for new, _ in differing}
        named = {dimension for dimension, name in other.named if name in agreeing}
        return [
            (new, old)
            for new, old in differing
            if new.dimension not in located and (new.dimension not in named or new.name in {*texts, new.dimension})
        ]

    def completed_by(self, other: Meaning) -> Meaning:
        """A file that lacks coordinates agrees with any, so later files are held to the first that has them."""
        known = {each.name for each in self.auxiliary}
        auxiliary = (*self.auxiliary, *(each for each in other.auxiliary if each.name not in known))
        completed = self._replace(auxiliary=auxiliary, units=self.units or other.units)
        if not self.axes or (len(self.axes) == len(other.axes) and _known(other) > _known(self)):
            return completed._replace(axes=other.axes, origin=other.origin if other.axes else self.origin)
        return completed


class AxisPosition(NamedTuple):
    """Where a variable lies along one of its axes, by one of the coordinates along that axis."""

    #: The same for all the usual names of a coordinate.
    kind: str
    name: str
    length: int
    is_of_samples: bool
    values: ComparedValue


def positions(variable: Variable, sample_axis: int | None) -> Iterator[AxisPosition]:
    """Times within a sample are left out, since an input and its target may well lie at different ones."""
    for axis, (dimension, length) in enumerate(zip(variable.named_axes, variable.data.shape)):
        if dimension.continues and axis != sample_axis:
            continue
        own = [(dimension.name.rpartition("/")[2], dimension.coordinates)]
        for name, coordinates in own if axis == sample_axis else [*own, *dimension.auxiliary]:
            if coordinates:
                values = ComparedValue(coordinates.digest, coordinates.summary)
                yield AxisPosition(usual_name(name), name, length, axis == sample_axis, values)


def usual_name(dimension: str) -> str:
    name = dimension.rpartition("/")[2].lower()
    return _USUAL_NAMES.get(name, name)


def contrast(ours: ComparedValue, our_file: str, theirs: ComparedValue, their_file: str) -> str:
    """How the coordinates of two files differ, for a message."""
    if ours.shown == theirs.shown:
        return f"{ours.shown} in both {our_file} and {their_file}, but not the same ones in the same order"
    return f"{ours.shown} in {our_file}, and {theirs.shown} in {their_file}"


def coordinate_name(variable: Variable) -> str | None:
    """None unless the variable is a coordinate. Its own name may have been replaced by a field's."""
    return variable.dimensions[0].name.rpartition("/")[2] if variable.is_coordinate else variable.auxiliary


def _known(meaning: Meaning) -> int:
    return sum(axis.coordinates is not None for axis in meaning.axes)
