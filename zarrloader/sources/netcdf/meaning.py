"""Records what a field's numbers and axes stand for, so that ingest can check that files belong together.

Two files with arrays of one shape may still differ in their units, scales or grids. A ``Meaning`` holds those facts for
one field in one file. The store keeps it, so appends are checked too.
"""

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
    """A property of a file, such as its grid, as a key to compare and a text to show."""

    #: Files may be joined only if their keys are equal.
    key: str
    #: The description for messages.
    shown: str


class AxisMeaning(NamedTuple):
    """The name and coordinates of one axis within a sample."""

    name: str
    #: None if the axis has no coordinates, or if they are times, which differ from file to file.
    coordinates: ComparedValue | None


class Coordinate(NamedTuple):
    """A coordinate along an axis within a sample. It has the dimension's own name, unless it is an auxiliary one."""

    dimension: str
    name: str
    values: ComparedValue


class Meaning(NamedTuple):
    """The encoding, units and axes of one field's values. The names of the attributes are keys in the store."""

    #: The name of the file that it was taken from, for messages.
    origin: str
    #: The scale, offset and fill values, and the units and calendar of times.
    packing: ComparedValue
    timing: ComparedValue
    units: str
    #: The name of the sample axis, or "" if that has none.
    along: str
    axes: tuple[AxisMeaning, ...]
    auxiliary: tuple[Coordinate, ...] = ()

    @classmethod
    def of(cls, variable: Variable, axis: int | None, origin: str) -> Meaning:
        """Describe a variable of the file ``origin``, whose samples run along ``axis``."""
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
        """The dimension and the name of each of its coordinates."""
        own = [(axis.name, axis.name) for axis in self.axes if axis.coordinates]
        return own + [(each.dimension, each.name) for each in self.auxiliary]

    @property
    def dimensions(self) -> list[str]:
        """The name of the sample axis, and then those of a sample's axes. An axis without a name has ""."""
        return [self.along, *(axis.name for axis in self.axes)]

    def has_moved_dimensions(self, other: Meaning) -> bool:
        """Whether the other has one of these dimensions at another position."""
        ours, theirs = self.dimensions, other.dimensions
        return len(ours) == len(theirs) and any(old != new and new and new in ours for old, new in zip(ours, theirs))

    def differences(self, other: Meaning) -> list[tuple[Coordinate, ComparedValue]]:
        """Each coordinate of ``other`` that has different values here, together with the values that it has here."""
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
        """Those ``differences`` after which the store could not tell where the other file's values lie.

        ``in_file`` has all the variables of the other file, and ``stored`` has those that become fields. A coordinate
        that is a field may differ, because each row then has its own.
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
        """Add what the other knows and this one lacks.

        A file without coordinates agrees with any file, so later files are compared with the first one that has them.
        """
        known = {each.name for each in self.auxiliary}
        auxiliary = (*self.auxiliary, *(each for each in other.auxiliary if each.name not in known))
        completed = self._replace(auxiliary=auxiliary, units=self.units or other.units)
        if not self.axes or (len(self.axes) == len(other.axes) and _known(other) > _known(self)):
            return completed._replace(axes=other.axes, origin=other.origin if other.axes else self.origin)
        return completed


class AxisPosition(NamedTuple):
    """The values of one coordinate along one axis of a variable. Ingest compares these between paired variables."""

    #: The coordinate's usual name, which is the same for "lat" and "latitude".
    kind: str
    name: str
    length: int
    is_of_samples: bool
    values: ComparedValue


def positions(variable: Variable, sample_axis: int | None) -> Iterator[AxisPosition]:
    """Yield a variable's coordinates. Times within a sample are left out, as a target may be later than its input."""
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
    """Describe for a message how the coordinates of two files differ."""
    if ours.shown == theirs.shown:
        return f"{ours.shown} in both {our_file} and {their_file}, but not the same ones in the same order"
    return f"{ours.shown} in {our_file}, and {theirs.shown} in {their_file}"


def coordinate_name(variable: Variable) -> str | None:
    """The name that a coordinate has in its file, or None for any other variable. ``name`` may be a field's by now."""
    return variable.dimensions[0].name.rpartition("/")[2] if variable.is_coordinate else variable.auxiliary


def _known(meaning: Meaning) -> int:
    return sum(axis.coordinates is not None for axis in meaning.axes)
