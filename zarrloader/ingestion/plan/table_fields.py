"""The fields that come from a label table."""

from __future__ import annotations

from collections.abc import Sequence

from zarrloader.arrays import TEXT, Array
from zarrloader.ingestion.labels.cells import as_numbers, as_text, as_values
from zarrloader.ingestion.labels.join import JoinedLabels
from zarrloader.ingestion.labels.spelling import near_duplicates
from zarrloader.ingestion.labels.tags import multihot
from zarrloader.ingestion.plan.annotations import Annotations, stays_text
from zarrloader.ingestion.plan.naming import Namer
from zarrloader.ingestion.plan.plan import Origin, PlannedField
from zarrloader.ingestion.plan.reading import LABEL, SPLIT, Reading
from zarrloader.ingestion.recipe import MULTIHOT
from zarrloader.store.store import Store
from zarrloader.text import listing
from zarrloader.writing.specs import FieldSpec, TextAs


def from_table(labels: JoinedLabels, reading: Reading, namer: Namer, base: Store | None) -> Annotations:
    fields, columns, notices = [], {}, list(labels.notices)
    for column, cells in labels.columns.items():
        name = namer.claim(column)
        origin = f"{labels.origin}, column {name}"
        if reading.recipe.dtypes.get(name) == MULTIHOT:
            spec, columns[name] = _tags(name, cells, origin, base)
            notices += near_duplicates(name, spec.features or ())
        else:
            typed = as_numbers if base is not None and name in base.fields else as_values
            columns[name] = as_text(cells) if stays_text(name, reading, base) else typed(cells, origin)
            spec = FieldSpec(name, (), columns[name].dtype, TextAs.CATEGORY if name in (SPLIT, LABEL) else TextAs.AUTO)
            if column in labels.gaps:
                notices.append(labels.gaps[column])
            if spec.dtype == TEXT:
                notices += near_duplicates(name, [*_stored_classes(name, base), *cells])
        fields.append(PlannedField(spec, Origin.TABLE, variable=column))
    if labels.key_field is not None:
        joined = f"{labels.origin} is joined by {labels.key_field}."
        return Annotations(fields, of_rows=columns, notices=[joined, *notices])
    joined = f"{labels.origin} is joined by file name, and gives {listing(columns)}."
    return Annotations(fields, of_sources=columns, notices=[*notices, joined])


def _tags(name: str, cells: Sequence[str], origin: str, base: Store | None) -> tuple[FieldSpec, Array]:
    stored = base.features(name) if base is not None and name in base.fields else None
    tags, matrix = multihot(cells, origin, None if stored is None else stored.tolist())
    return FieldSpec(name, (len(tags),), matrix.dtype, features=tags), matrix


def _stored_classes(name: str, base: Store | None) -> list[str]:
    if base is None or name not in base.fields or base.fields[name].kind != "category":
        return []
    return base.categories(name).tolist()
