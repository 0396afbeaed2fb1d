"""Whether a label table names the files, or the samples by one of their fields."""

from __future__ import annotations

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.join import JoinedLabels, join_labels
from zarrloader.ingestion.labels.matching import FileMatcher, IdentifierMatcher
from zarrloader.ingestion.labels.table import KeyedTable, Table
from zarrloader.ingestion.plan.naming import Namer
from zarrloader.ingestion.plan.plan import PlannedField
from zarrloader.ingestion.plan.portion import SourcePortion, Wanted
from zarrloader.ingestion.plan.reading import Reading
from zarrloader.ingestion.plan.variables import PlannedVariables, plan_variables
from zarrloader.store.store import Store
from zarrloader.writing.geometry import laid_out
from zarrloader.writing.specs import TextAs

_READING_MEMORY = 256 << 20


def join_table(
    table: Table, files: FileMatcher, by_file: KeyedTable | None, reading: Reading, base: Store | None
) -> JoinedLabels:
    """``by_file`` is the table as it names the files, if it does at all."""
    usable_by_file = by_file is not None and not by_file.repeats
    share_of_files = by_file.matched / len(files.items) if by_file and usable_by_file else 0
    if share_of_files < 1:
        namer = Namer()
        for level in reading.folders:  # as the planner will, so that the key has its final name
            namer.claim(level)
        variables = plan_variables(reading, namer, base)
        if joined := _join_by_identifier(table, variables, share_to_beat=share_of_files):
            return joined
    if by_file is None:
        raise SourceError(
            f"No column of {table.origin} names the files (such as {files.items[0]}) or their samples' identifiers. "
            "Tables are joined by name, never by row order: add such a column, beside at least one of labels."
        )
    return join_labels(by_file, files, key_field=None)


def _join_by_identifier(table: Table, variables: PlannedVariables, share_to_beat: float) -> JoinedLabels | None:
    keys = [planned for planned in variables.fields if not planned.spec.shape and planned.spec.dtype.kind in "Oiu"]
    for key in sorted(keys, key=_likeliest_first):
        identifiers = _read_as_text(key, variables)
        if not _is_declared_identifier(key) and len(set(identifiers)) < len(identifiers):
            continue
        matcher = IdentifierMatcher(identifiers)
        keyed = table.keyed_by(matcher)
        if keyed and keyed.matched / len(identifiers) > share_to_beat:
            return join_labels(keyed, matcher, key.name)
    return None


def _is_declared_identifier(planned: PlannedField) -> bool:
    return planned.spec.text_as is TextAs.STRINGS


def _likeliest_first(planned: PlannedField) -> tuple[bool, bool]:
    return not _is_declared_identifier(planned), planned.spec.dtype != TEXT


def _read_as_text(planned: PlannedField, variables: PlannedVariables) -> list[str | None]:
    rows = sum(segment.rows for segment in variables.segments)
    portion = SourcePortion([Wanted(planned, laid_out(planned.spec))], variables.segments, 0, rows, _READING_MEMORY)
    values = (value for slab in portion.slabs() for value in slab[planned.name].to_dense().tolist())
    return [None if value is None else str(value) for value in values]
