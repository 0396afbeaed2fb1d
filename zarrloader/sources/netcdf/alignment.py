"""Transposes and reverses variables, so that their dimensions have the same order and direction in every file.

One file may have (time, lat, lon) with rising latitudes, and the next (time, lon, lat) with falling ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from zarrloader.sources.dimensions import Dimension
from zarrloader.sources.protocol import Variable
from zarrloader.sources.views import Reoriented
from zarrloader.text import listing


class Aligner:
    """Aligns variables with the first file that had them, or with what an existing store has ``recorded``."""

    def __init__(self, recorded: Mapping[str, Any], learns: bool = True) -> None:
        #: The dimensions of each variable, in the wanted order.
        self._orders: dict[str, list[str]] = dict(recorded.get("orders", {}))
        #: The digest of each dimension's coordinates, in the wanted direction.
        self._directions: dict[str, str] = dict(recorded.get("directions", {}))
        self._learns = learns
        #: For each change that was made, the files that needed it.
        self._changed: dict[str, dict[str, None]] = {}

    def to_record(self) -> dict[str, Any]:
        return {"orders": self._orders, "directions": self._directions}

    @property
    def notices(self) -> list[str]:
        return [f"To match the first file, {what} in {listing(names, 3)}." for what, names in self._changed.items()]

    def stop_learning(self) -> None:
        self._learns = False

    def align(self, variables: Sequence[Variable], file: str) -> list[Variable]:
        if self._learns:
            self._learn(variables)
        return [self._aligned(variable, file) for variable in variables]

    def _learn(self, variables: Sequence[Variable]) -> None:
        """Note the order and direction of what is new in this file.

        A new variable takes the order of an earlier file's variable with the same dimensions, since the two may be
        paired.
        """
        new = [variable for variable in variables if len(variable.named_axes) > 1 and variable.name not in self._orders]
        earlier = {frozenset(order): order for order in reversed(self._orders.values())} if new else {}
        for variable in new:
            names = [dimension.name for dimension in variable.named_axes]
            self._orders[variable.name] = earlier.get(frozenset(names), names)
        for dimension in (dimension for variable in variables for dimension in variable.named_axes):
            if dimension.coordinates and not dimension.continues:
                self._directions.setdefault(dimension.name, dimension.coordinates.digest)

    def _aligned(self, variable: Variable, file: str) -> Variable:
        order = self._order(variable)
        backwards = [axis for axis, dimension in enumerate(variable.named_axes) if self._runs_backwards(dimension)]
        changes = [f"{variable.named_axes[axis].name} is reversed" for axis in backwards]
        if order != sorted(order):
            changes.append(f"{variable.name} is transposed")
        if not changes:
            return variable
        for change in changes:
            self._changed.setdefault(change, {})[file] = None
        dimensions = [each.reversed() if axis in backwards else each for axis, each in enumerate(variable.named_axes)]
        reordered = tuple(dimensions[axis] for axis in order)
        return replace(
            variable,
            data=Reoriented(variable.data, order, backwards),
            dimensions=reordered if variable.dimensions else (),
            labelled=reordered if variable.labelled else (),
            axis=None if variable.axis is None else order.index(variable.axis),
        )

    def _order(self, variable: Variable) -> list[int]:
        """The variable's axes, in the order in which they are wanted."""
        names = [dimension.name for dimension in variable.named_axes]
        wanted = self._orders.get(variable.name, names)
        if sorted(wanted) == sorted(names) and len(set(names)) == len(names) and all(names):
            return [names.index(name) for name in wanted]
        return list(range(len(names)))

    def _runs_backwards(self, dimension: Dimension) -> bool:
        if dimension.continues or (coordinates := dimension.coordinates) is None:
            return False
        return coordinates.digest != self._directions.get(dimension.name) == coordinates.reversed_digest
