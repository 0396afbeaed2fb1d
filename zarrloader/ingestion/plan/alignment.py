"""Before anything is guessed: decode variables if asked, and turn them the way that the first file has them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.sources.file import OpenSource
from zarrloader.sources.netcdf.decoding import decoded
from zarrloader.sources.netcdf.dimensions import Dimension
from zarrloader.sources.protocol import Access, Data, RowReader, Variable, read_dense
from zarrloader.text import listing


class Aligner:
    """Learns from the first file that has each variable and dimension, unless a store has recorded them."""

    def __init__(self, recorded: Mapping[str, Any], decode: bool, learns: bool = True) -> None:
        #: Each variable's dimensions in order, and the digest of each dimension's coordinates.
        self._orders: dict[str, list[str]] = dict(recorded.get("orders", {}))
        self._directions: dict[str, str] = dict(recorded.get("directions", {}))
        self._decode = decode
        self._learns = learns
        #: The files to which each change was made.
        self._changed: dict[str, dict[str, None]] = {}

    def to_record(self) -> dict[str, Any]:
        return {"orders": self._orders, "directions": self._directions}

    @property
    def notices(self) -> list[str]:
        return [f"To match the first file, {what} in {listing(names, 3)}." for what, names in self._changed.items()]

    def align(self, file: SourceFile) -> SourceFile:
        variables = file.contents.variables
        if not any(variable.dimensions or variable.encoding for variable in variables):
            return file
        turned = (self._turned(variable, file.source.name) for variable in variables)
        variables = [decoded(variable) if self._decode else variable for variable in turned]
        return file._replace(contents=replace(file.contents, variables=variables))

    def _turned(self, variable: Variable, file: str) -> Variable:
        order = self._order(variable)
        backwards = [axis for axis, dimension in enumerate(variable.dimensions) if self._runs_backwards(dimension)]
        changes = [f"{variable.dimensions[axis].name} is reversed" for axis in backwards]
        if order != sorted(order):
            changes.append(f"{variable.name} is transposed")
        if not changes:
            return variable
        for change in changes:
            self._changed.setdefault(change, {})[file] = None
        dimensions = [each.reversed() if axis in backwards else each for axis, each in enumerate(variable.dimensions)]
        return replace(
            variable,
            data=_Turned(variable.data, order, backwards),
            dimensions=tuple(dimensions[axis] for axis in order),
            axis=None if variable.axis is None else order.index(variable.axis),
        )

    def _order(self, variable: Variable) -> list[int]:
        """Its axes, in the order in which they are wanted."""
        names = [dimension.name for dimension in variable.dimensions]
        if len(names) > 1 and self._learns:
            self._orders.setdefault(variable.name, names)
        wanted = self._orders.get(variable.name, names)
        if sorted(wanted) == sorted(names) and len(set(names)) == len(names):
            return [names.index(name) for name in wanted]
        return list(range(len(names)))

    def _runs_backwards(self, dimension: Dimension) -> bool:
        if dimension.continues or (coordinates := dimension.coordinates) is None:
            return False
        if self._learns:
            self._directions.setdefault(dimension.name, coordinates.digest)
        return coordinates.digest != self._directions.get(dimension.name) == coordinates.reversed_digest


class _Turned(Data):
    """An array with some of its axes reversed, and then all of them in another order."""

    def __init__(self, inner: Data, order: Sequence[int], backwards: Sequence[int]) -> None:
        self.shape = tuple(inner.shape[axis] for axis in order)
        self.dtype = inner.dtype
        self._inner = inner
        self._order = order
        self._backwards = tuple(backwards)

    @property
    def serial(self) -> bool:
        return self._inner.serial

    def share(self) -> float:
        return self._inner.share()

    def access(self, axis: int, remote: bool) -> Access:
        return self._inner.access(self._order[axis], remote)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        along, count = self._order[axis], self.shape[axis]
        read_inner = self._inner.reader(file, along)

        def read(start: int, stop: int) -> Any:
            if along in self._backwards:
                start, stop = count - stop, count - start
            values = np.moveaxis(read_dense(read_inner, start, stop), 0, along)
            return np.moveaxis(np.flip(values, self._backwards).transpose(self._order), axis, 0)

        return read
