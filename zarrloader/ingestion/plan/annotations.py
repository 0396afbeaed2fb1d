"""The fields that come from placeholders, folder names and variable names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from zarrloader.arrays import TEXT, Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.cells import as_names, as_partitions, as_text
from zarrloader.ingestion.plan.appending import has_no_values
from zarrloader.ingestion.plan.naming import Namer
from zarrloader.ingestion.plan.plan import Origin, PlannedField
from zarrloader.ingestion.plan.reading import LABEL, SPLIT, Reading
from zarrloader.ingestion.recipe import TEXT_TYPES
from zarrloader.rows import Ragged
from zarrloader.store.store import Store
from zarrloader.text import listing
from zarrloader.writing.specs import FieldSpec, TextAs


@dataclass(frozen=True)
class Annotations:
    fields: Sequence[PlannedField] = ()
    #: Their values by name, with an entry for each source, group or row.
    of_sources: Mapping[str, Array] = field(default_factory=dict)
    of_groups: Mapping[str, Array] = field(default_factory=dict)
    of_rows: Mapping[str, Array | Ragged] = field(default_factory=dict)
    notices: Sequence[str] = ()


def from_folders(reading: Reading, namer: Namer, base: Store | None) -> Annotations:
    columns = {}
    for level, cells in reading.folders.items():
        name = namer.claim(level)
        columns[name] = as_text(cells) if stays_text(name, reading, base) else as_names(cells)
        if level not in (reading.recipe.path_fields or ()) and not stays_text(name, reading, base):
            columns[name] = as_partitions(cells)
    fields = [_scalar_field(name, values, Origin.FOLDERS, TextAs.CATEGORY) for name, values in columns.items()]
    return Annotations(fields, of_sources=columns)


def from_placeholders(reading: Reading, namer: Namer, base: Store | None) -> Annotations:
    found = [group.placeholders or {} for group, _ in reading.groups]
    fields, columns = [], {}
    for placeholder in found[0]:
        name = namer.claim(placeholder)
        # X beside X_test is the training set.
        cells = [values[placeholder] or ("train" if placeholder == SPLIT else "") for values in found]
        # 007 is an identifier, unless the store has made numbers of its like.
        zeros_lead = base is None and any(len(cell) > 1 and cell.startswith("0") for cell in cells)
        columns[name] = as_text(cells) if zeros_lead or stays_text(name, reading, base) else as_names(cells)
        text_as = TextAs.CATEGORY if name in (SPLIT, LABEL) else TextAs.AUTO
        fields.append(_scalar_field(name, columns[name], Origin.PLACEHOLDER, text_as))
    return Annotations(fields, of_groups=columns)


def from_variable_names(reading: Reading, namer: Namer) -> Annotations:
    """The field of splits. Segments get its values from their groups."""
    if not reading.splits_in_variable_names:
        return Annotations()
    for group, _ in reading.groups:
        if group.split is None:
            raise SourceError(
                f"Some files name their splits, as in X_train, but {group.source.url} does not. Choose with --field."
            )
    splits = dict.fromkeys(group.split for group, _ in reading.groups)
    planned = PlannedField(FieldSpec(namer.claim(SPLIT), (), TEXT, TextAs.CATEGORY), Origin.VARIABLE_NAMES)
    return Annotations([planned], notices=[f"The variables' names declare the splits {listing(splits)}."])


def stays_text(name: str, reading: Reading, base: Store | None) -> bool:
    """Whether names that look like numbers must not become numbers."""
    field = base.fields.get(name) if base else None
    text_in_store = bool(base and field and field.kind != "number" and not has_no_values(base, field))
    return name == SPLIT or reading.recipe.dtypes.get(name) in TEXT_TYPES or text_in_store


def _scalar_field(name: str, values: Array, origin: Origin, text_as: TextAs) -> PlannedField:
    return PlannedField(FieldSpec(name, (), values.dtype, text_as), origin)
