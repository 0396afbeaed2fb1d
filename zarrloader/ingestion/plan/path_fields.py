"""Plans the fields whose values come from names: of placeholders, of folders, of variables, and of recordings.

``planner`` calls the ``from_...`` functions. ``label_fields`` returns the same ``MetadataFields`` for label tables.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.patterns import LABEL, OPTIONAL, SPLIT
from zarrloader.ingestion.plan.appending import has_no_values
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.plan.plan import FieldOrigin, PlannedField
from zarrloader.ingestion.plan.subjects import ID, names_in
from zarrloader.ingestion.plan.volumes import SHORT_SPLITS, is_of_volumes
from zarrloader.ingestion.recipe import TEXT_TYPES
from zarrloader.rows import Ragged
from zarrloader.sources.edf.header import EDF
from zarrloader.store.store import Store
from zarrloader.tables.parsing import as_text, parse_names, parse_partitions
from zarrloader.text import listing
from zarrloader.writing.specs import FieldSpec, TextAs


@dataclass(frozen=True)
class MetadataFields:
    """Some fields that do not come from variables, together with their values, which are known at planning time."""

    fields: Sequence[PlannedField] = ()
    #: The values by field name. Each field is in one of the three, with an entry for each source, group or row.
    of_sources: Mapping[str, Array] = field(default_factory=dict)
    of_groups: Mapping[str, Array] = field(default_factory=dict)
    of_rows: Mapping[str, Array | Ragged] = field(default_factory=dict)
    notices: Sequence[str] = ()


def from_folders(interpretation: Interpretation, namer: FieldNamer, base: Store | None) -> MetadataFields:
    columns = {}
    for level, cells in interpretation.folders.items():
        name = namer.claim(level)
        are_partitions = {level, level + OPTIONAL}.isdisjoint(interpretation.recipe.path_fields or ())
        columns[name] = _typed(name, cells, interpretation, base, are_partitions)
    fields = [_scalar_field(name, values, FieldOrigin.FOLDERS, TextAs.CATEGORY) for name, values in columns.items()]
    return MetadataFields(fields, of_sources=columns)


def from_placeholders(interpretation: Interpretation, namer: FieldNamer, base: Store | None) -> MetadataFields:
    found = [group.placeholders or {} for group, _ in interpretation.groups]
    fields, columns = [], {}
    for placeholder in found[0]:
        name = namer.claim(placeholder)
        # X beside X_test is the training set.
        cells = [values[placeholder] or ("train" if placeholder == SPLIT else "") for values in found]
        if placeholder == SPLIT and is_of_volumes(interpretation):
            cells = [SHORT_SPLITS.get(cell, cell) for cell in cells]
        columns[name] = _typed(name, cells, interpretation, base)
        text_as = TextAs.CATEGORY if name in (SPLIT, LABEL) else TextAs.AUTO
        fields.append(_scalar_field(name, columns[name], FieldOrigin.PLACEHOLDER, text_as))
    return MetadataFields(fields, of_groups=columns)


def from_variable_names(interpretation: Interpretation, namer: FieldNamer) -> MetadataFields:
    """Plan the field ``split`` for variables such as X_train. Each segment gets the value from its group."""
    if not interpretation.splits_in_variable_names:
        return MetadataFields()
    for group, _ in interpretation.groups:
        if group.split is None:
            raise SourceError(
                f"Some files name their splits, as in X_train, but {group.source.url} does not. Choose with --field."
            )
    splits = dict.fromkeys(group.split for group, _ in interpretation.groups)
    planned = PlannedField(FieldSpec(namer.claim(SPLIT), (), TEXT, TextAs.CATEGORY), FieldOrigin.VARIABLE_NAMES)
    return MetadataFields([planned], notices=[f"The variables' names declare the splits {listing(splits)}."])


def from_recording_names(interpretation: Interpretation, namer: FieldNamer, base: Store | None) -> MetadataFields:
    """Plan ``subject`` and ``id`` for recordings and volumes, unless other fields have those names.

    A new store gets ``subject`` if every path names one, and ``id`` if no two files have the same name.
    """
    if not is_of_volumes(interpretation) and any(
        cohort.example.contents.format != EDF for cohort in interpretation.cohorts
    ):
        return MetadataFields()
    columns = {}
    for name, cells in names_in([source.name for source in interpretation.sources]).items():
        if base is None:
            is_wanted = name != ID or len(set(cells)) == len(cells)
        else:
            is_wanted = name in base.fields and name not in base.catalogue.added
        if is_wanted and namer.is_free(name):
            if all(cells):
                columns[namer.claim(name)] = _typed(name, cells, interpretation, base)
            elif base is not None:
                odd = interpretation.sources[cells.index("")]
                raise SourceError(
                    f"{base.storage.url} has the field {name}, and the path {odd.name} "
                    "names none. Give the file a name or a folder like those of the others, such as S001 or sub-01."
                )
    fields = [_scalar_field(name, values, FieldOrigin.FILE_NAMES, TextAs.CATEGORY) for name, values in columns.items()]
    return MetadataFields(fields, of_sources=columns)


def stays_text(name: str, interpretation: Interpretation, base: Store | None) -> bool:
    """Whether a field's values must stay text, even if they look like numbers."""
    field = base.fields.get(name) if base else None
    text_in_store = bool(base and field and field.kind != "number" and not has_no_values(base, field))
    names_cases = name == ID and is_of_volumes(interpretation) and name not in interpretation.recipe.dtypes
    return name == SPLIT or names_cases or interpretation.recipe.dtypes.get(name) in TEXT_TYPES or text_in_store


def _typed(
    name: str, cells: Sequence[str], interpretation: Interpretation, base: Store | None, are_partitions: bool = False
) -> Array:
    """Parse names as numbers if they all are, and else keep them as text.

    A name such as 007 stays text, unless ``--dtype`` or the stored field asks for numbers.
    """
    if stays_text(name, interpretation, base):
        return as_text(cells)
    field = base.fields.get(name) if base else None
    wanted = np.dtype(np.int64) if name in interpretation.recipe.dtypes or (field and field.kind == "number") else None
    if wanted is not None and not any(cells):  # as when only files without a class are appended
        return np.full(len(cells), np.nan)
    values = parse_partitions(cells, wanted) if are_partitions else parse_names(cells, wanted)
    return values if values.dtype.kind in "iuf" else as_text(cells)


def _scalar_field(name: str, values: Array, origin: FieldOrigin, text_as: TextAs) -> PlannedField:
    return PlannedField(FieldSpec(name, (), values.dtype, text_as), origin)
