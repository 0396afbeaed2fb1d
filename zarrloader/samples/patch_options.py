"""The public description of patches."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zarrloader.errors import UsageError
from zarrloader.text import optional_number, whole_number

#: Shares such as 0.1, 0.2 and 0.7 add up to a little more than 1.
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class Patches:
    """Makes a loader's samples parts of rows: ``repo.loader("train", 4, patch=Patches((96, 96, 96)))``.

    A shuffled loader cuts patches at random places. Any other loader gives a grid of patches that covers each row.

    Parameters
    ----------
    shape : tuple or dict
        The patch's size. A tuple gives the leading axes of the loader's largest field. A dict gives axes by name or
        by number, as in ``{"lat": 32, "lon": 32}``. Other axes come whole.
    per_row : int, optional
        How many random patches each row gives in an epoch. The default is as many as would cover the row.
    prefer : dict, optional
        For a field, the share of random patches that are centred on a value other than zero: ``{"mask": 0.33}``.
    overlap : float
        The share of a patch that neighbours on the grid have in common.
    at : pandas.DataFrame, optional
        A table with a line for each patch. ``_row``, or fields that identify a row, say where the patch is cut from.
        The origins are in a column named after each axis, or ``axis0`` and so on. Integers count entries, and a
        ``Timedelta`` is converted by the row's ``sample_rate``. Other columns come along in the batches.
    """

    shape: Sequence[int] | Mapping[str | int, int]
    per_row: int | None = None
    prefer: Mapping[str, float] | None = None
    overlap: float = 0.0
    at: Any = None

    def __post_init__(self) -> None:
        checked = {
            "shape": _checked_shape(self.shape),
            "per_row": optional_number(self.per_row, "per_row", 1),
            "prefer": _checked_shares(self.prefer),
            "at": _own_table(self.at),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if not _is_share(self.overlap) or self.overlap == 1:
            raise UsageError(f"overlap is a share of the patch, from 0 to less than 1, and not {self.overlap!r}.")
        for option in ("per_row", "prefer", "overlap") if self.at is not None else ():
            if getattr(self, option):
                raise UsageError(f"at lists every patch, so {option} has no meaning beside it. Leave one out.")

    @classmethod
    def of(cls, given: Any) -> Patches:
        return given if isinstance(given, Patches) else cls(given)

    def __repr__(self) -> str:
        table = None if self.at is None else f"<{len(self.at):,} lines>"
        options = {"per_row": self.per_row, "prefer": self.prefer, "overlap": self.overlap, "at": table}
        return f"Patches({self.shape}{''.join(f', {name}={value}' for name, value in options.items() if value)})"


def _checked_shape(shape: Any) -> tuple[int, ...] | dict[Any, int]:
    shape = shape.tolist() if hasattr(shape, "tolist") else shape
    if not isinstance(shape, Mapping | tuple | list) or not shape:
        raise UsageError(
            'patch takes a size for each leading axis, as in (96, 96, 96), or sizes by axis, as in {"time": 1000}, '
            f"and not {shape!r}."
        )
    given = shape.items() if isinstance(shape, Mapping) else enumerate(shape)
    sizes = {axis: whole_number(size, f"The size of a patch along axis {axis!r}", 1) for axis, size in given}
    return sizes if isinstance(shape, Mapping) else tuple(sizes.values())


def _is_share(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) <= 1


def _checked_shares(prefer: Any) -> dict[str, float] | None:
    if prefer is None:
        return None
    if not isinstance(prefer, Mapping) or not all(map(_is_share, prefer.values())):
        raise UsageError(f'prefer takes a share from 0 to 1 for a field, as in {{"mask": 0.33}}, and not {prefer!r}.')
    if sum(prefer.values()) > 1 + _ROUNDING:
        raise UsageError(f"The shares in prefer add up to {sum(prefer.values()):g}. Make them 1 or less in all.")
    return {name: float(share) for name, share in prefer.items()}


def _own_table(at: Any) -> Any:
    """A copy, since a loader goes back to it whenever it loads a state."""
    if at is None:
        return None
    import pandas as pd

    if not isinstance(at, pd.DataFrame):
        raise UsageError(f"at takes a pandas DataFrame with a line for each patch, and not a {type(at).__name__}.")
    if not at.columns.is_unique:
        raise UsageError(f"at has two columns named {at.columns[at.columns.duplicated()][0]!r}. Drop one.")
    in_index = [name for name in at.index.names if name is not None and name not in at.columns]
    return at.reset_index(in_index) if in_index else at.copy()
