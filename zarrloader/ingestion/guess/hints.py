"""Options that would probably serve better than the defaults. They are only mentioned, never applied."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from zarrloader.arrays import TEXT
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.sources.dense import RecordMember
from zarrloader.store.schema import PROVENANCE
from zarrloader.writing.geometry import Geometry

#: With fewer, whole numbers in one column are no evidence.
_LEAST_ROWS, _LEAST_COLUMNS = 8, 3
_FEW_FIELDS = 3


def hints(plan: Plan, geometry: Geometry) -> list[str]:
    """For a new store whose fields were not chosen."""
    return [*_label_column(plan, geometry), *_like_members(plan)]


def _label_column(plan: Plan, geometry: Geometry) -> Iterator[str]:
    """A lone table of measurements whose first or last column holds a few whole numbers."""
    main, *others = plan.fields
    alone = all(other.name in PROVENANCE for other in others)
    is_table = len(main.spec.shape) == 1 and main.spec.dtype.kind == "f" and geometry.fields[0].layout.addressable
    if not (alone and is_table and plan.segments[0].extracts[main.name].axis == 0):
        return
    rows = np.concatenate(geometry.samples[main.name])
    count, width = rows.shape
    whole = (rows == np.round(rows)).all(axis=0)
    if count < _LEAST_ROWS or width < _LEAST_COLUMNS or whole.sum() >= width / 2:
        return
    for column, rest in ((width - 1, f":{width - 1}"), (0, "1:")):
        if whole[column] and len(np.unique(rows[:, column])) <= count / 2:
            yield (
                f"Column {column} of {main.variable} looks like a label. To make it a field of its own: "
                f"--field 'x={main.variable}[:, {rest}]' --field 'y={main.variable}[:, {column}]' --dtype y=int64"
            )
            return


def _like_members(plan: Plan) -> Iterator[str]:
    """Records that begin with many numbers of one type."""
    extracts = plan.segments[0].extracts
    members = [
        planned
        for planned in plan.fields
        if planned.name in extracts and isinstance(extracts[planned.name].data, RecordMember) and not planned.spec.shape
    ]
    run = list(takewhile(lambda planned: planned.spec.dtype == members[0].spec.dtype, members))
    if len(run) > _FEW_FIELDS and run[0].spec.dtype != TEXT and not any(planned.optional for planned in plan.fields):
        rest = "".join(f" --field {planned.name}={planned.variable}" for planned in members[len(run) :][:_FEW_FIELDS])
        yield (
            f"{len(run)} like columns each become a field. One 2-D field loads much faster: "
            f"--field x={run[0].variable}..{run[-1].variable}{rest}"
        )
