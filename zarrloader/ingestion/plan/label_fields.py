"""Plans the fields that come from label tables: it parses the joined cells as numbers, categories, tags or lists.

``planner`` calls ``from_table`` with the ``JoinedLabels`` that the ``labels`` package has made.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, offsets_of
from zarrloader.ingestion.labels.join import JoinedLabels
from zarrloader.ingestion.labels.tags import multihot, near_duplicates
from zarrloader.ingestion.patterns import LABEL, SPLIT
from zarrloader.ingestion.plan.appending import has_no_values
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.plan.path_fields import MetadataFields, stays_text
from zarrloader.ingestion.plan.plan import FieldOrigin, PlannedField
from zarrloader.ingestion.recipe import MULTIHOT
from zarrloader.rows import Ragged
from zarrloader.store.store import Store
from zarrloader.tables.parsing import parse_cells, parse_columns
from zarrloader.text import listing
from zarrloader.writing.specs import FieldSpec, TextAs


def from_table(
    labels: JoinedLabels, interpretation: Interpretation, namer: FieldNamer, base: Store | None
) -> MetadataFields:
    names = {column: namer.claim(column) for column in labels.columns}
    cells_of = {name: labels.columns[column] for column, name in names.items()}
    tags = {name for name in cells_of if interpretation.recipe.dtypes.get(name) == MULTIHOT}
    wanted = {name: _wanted_type(name, interpretation, base) for name in cells_of if name not in tags}
    ragged, of_text = _columns_of_lists(labels, names, wanted, base)
    wanted |= dict.fromkeys(of_text, TEXT)
    values, notices = parse_columns(
        {name: cells_of[name] for name in wanted if name not in ragged},
        labels.origin,
        wanted,
        missing=interpretation.recipe.missing_cells,
        dtypes=interpretation.recipe.dtypes,
        delimiter=labels.delimiter,
        places=labels.places,
        decimal=interpretation.recipe.decimal,
    )
    fields = []
    for column, name in names.items():
        if name in tags:
            spec, values[name] = _tags(name, cells_of[name], f"{labels.origin}, column {name}", base)
            notices += near_duplicates(name, spec.features or ())
        elif name in ragged:
            rows = ragged[name]
            spec = FieldSpec(name, (None, *rows.sample_shape[1:]), rows.dtype, mean_values=len(rows.values) / len(rows))
        else:
            is_class = name in (SPLIT, LABEL) or column == labels.split_column
            spec = FieldSpec(name, (), values[name].dtype, TextAs.CATEGORY if is_class else TextAs.AUTO)
            notices += [labels.gaps[column]] if column in labels.gaps else []
            if spec.dtype == TEXT:
                notices += near_duplicates(name, [*_stored_classes(name, base), *cells_of[name]])
        fields.append(PlannedField(spec, FieldOrigin.TABLE, variable=column))
    joined = f"{labels.origin} is joined by {labels.key or 'file name'}, and gives {listing(cells_of)}."
    notices = [joined, *labels.notices, *notices] if fields else [*labels.notices]
    if labels.by_row:
        return MetadataFields(fields, of_rows=values | ragged, notices=notices)
    # Ragged values are kept by row. A file with several lines is a single sample, so each group has one row.
    numbers = {source.name: number for number, source in enumerate(interpretation.sources)} if ragged else {}
    of_rows = {
        name: rows[np.array([numbers[g.source.name] for g, _ in interpretation.groups])]
        for name, rows in ragged.items()
    }
    return MetadataFields(fields, of_sources=values, of_rows=of_rows, notices=notices)


def _columns_of_lists(
    labels: JoinedLabels, names: Mapping[str, str], wanted: Mapping[str, DType | None], base: Store | None
) -> tuple[dict[str, Ragged], list[str]]:
    """Read the columns that have several values for a sample, or whose stored field does.

    Return those that hold numbers as ragged rows, by field, and the fields of the others, which stay text.
    """
    column_of = {name: column for column, name in names.items()}
    stored_ragged = {name for name in wanted if base and name in base.fields and base.fields[name].layout == "ragged"}
    ragged, of_text = {}, []
    for name in wanted.keys() & {*stored_ragged, *(names[column] for column in labels.several if column in names)}:
        lists = as_lists(labels.columns[column_of[name]], labels.origin, wanted[name])
        if lists is None:
            of_text.append(name)
        elif base and name in stored_ragged and not len(lists.values):
            # No new line shows the width, so the store's is used.
            ragged[name] = Ragged.with_gaps([None] * len(lists), lists.dtype, base.fields[name].shape)
        else:
            ragged[name] = lists
    return ragged, of_text


def as_lists(cells: Sequence[str], origin: str, wanted: DType | None) -> Ragged | None:
    """Parse cells of several lines into a ragged row each. Return None if they hold text.

    Each line has one number, or a list in brackets such as a box. All such lists must have the same length.
    """
    lists = [cell.split("\n") if cell.strip() else [] for cell in cells]
    lines = [line for each in lists for line in each]
    shape: tuple[int, ...] = (-1,)
    if all(line.startswith("[") for line in lines) and len(widths := {line.count(",") + 1 for line in lines}) == 1:
        lines, shape = [cell.strip() for line in lines for cell in line[1:-1].split(",")], (-1, *widths)
    values = parse_cells(lines, origin, wanted)
    if values.dtype.kind not in "biuf":
        return None
    return Ragged.of_entries(values.reshape(shape), offsets_of(list(map(len, lists))))


def _wanted_type(name: str, interpretation: Interpretation, base: Store | None) -> DType | None:
    """Return the type that the store or ``--dtype`` asks for, or None to infer it from the cells."""
    if stays_text(name, interpretation, base) and not (
        base and name in base.fields and base.fields[name].kind == "time"
    ):
        return TEXT
    if base is not None and name in base.fields:
        return None if has_no_values(base, base.fields[name]) else base.fields[name].dtype
    asked = interpretation.recipe.dtypes.get(name, "")
    return np.dtype(asked) if asked in np.sctypeDict and asked != "bytes" else None


def _tags(name: str, cells: Sequence[str], origin: str, base: Store | None) -> tuple[FieldSpec, Array]:
    stored = base.features(name) if base is not None and name in base.fields else None
    tags, matrix = multihot(cells, origin, None if stored is None else stored.tolist())
    return FieldSpec(name, (len(tags),), matrix.dtype, features=tags), matrix


def _stored_classes(name: str, base: Store | None) -> list[str]:
    if base is None or name not in base.fields or base.fields[name].kind != "category":
        return []
    return base.categories(name).tolist()
