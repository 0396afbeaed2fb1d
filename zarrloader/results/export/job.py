"""Runs ``export``: chooses the format, checks that the fields fit it, and writes the files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from zarrloader.errors import UsageError
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.progress import progress
from zarrloader.results.export.destination import ExportFolder
from zarrloader.results.export.file_names import FilePattern
from zarrloader.results.export.formats import MODULES, ending_of, format_of
from zarrloader.results.export.selection import SLAB_BYTES, ExportedRows
from zarrloader.storage import Location, open_storage
from zarrloader.storage.locations import checked, protocol_of
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.text import listing, notice, plural

#: If each row gets a file, several are written at a time, since each mostly waits for the disk or the bucket.
_LEAST_THREADS, _MOST_BYTES_AT_A_TIME = 4, 8 * SLAB_BYTES


def export(
    manifest: CommittedManifest,
    location: Location,
    split: str | None,
    fields: str | Iterable[str] | None,
    force: bool,
    storage_options: Mapping[str, Any] | None,
) -> None:
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"export takes a path or a URL, not a {type(location).__name__}.")
    path = checked(location)
    ending, selection = ending_of(path), ExportedRows.of(manifest, split, fields)
    format, pattern, store = format_of(ending), FilePattern(path, selection), selection.store
    selection = replace(selection, file_for_each_row=bool(pattern.fields))
    if fields is None and format.holds_one_field:
        own = [each for each in selection.fields if each.name not in PROVENANCE]
        selection = replace(selection, fields=[each for each in own if each not in pattern.fields] or own)
    if fields is not None and selection.statics and not format.holds_statics:
        raise UsageError(
            f"A {ending} file cannot hold {selection.statics[0].name}, because it has no value for each row. "
            "Export it to .nc, or leave it out."
        )
    _require_to_fit(selection, ending)
    in_no_split = store.rows - len(store.erased) - selection.count
    if format.rows_without_values and len(empty := format.rows_without_values(selection)):
        selection, name = selection.without(empty), selection.fields[0].name
        if not selection.count:
            raise UsageError(f"None of these rows has a value of {name}, so nothing was written. Name another split.")
        pattern = FilePattern(path, selection)
        notice(f"The export leaves out the {plural(len(empty), 'row')} without a value of {name}.")
    selection = selection.in_given_types()

    # The repository's storage options are passed on only if the export goes to the same kind of bucket.
    has_same_options = protocol_of(store.storage.url) in ("", protocol_of(path))
    storage = open_storage(pattern.folder, storage_options if has_same_options else None)
    destination = ExportFolder(storage, format, store, force)
    if pattern.fields:
        _write_each_row(destination, pattern, selection)
    else:
        destination.write(pattern.name, selection)
    if split is None and in_no_split:
        notice(f"The export leaves out the {plural(in_no_split, 'row')} that {manifest.ref} has in no split.")


def _require_to_fit(selection: ExportedRows, ending: str) -> None:
    format = format_of(ending)
    if format.holds_one_field and len(selection.fields) > 1:
        names = [field.name for field in selection.fields]
        raise UsageError(
            f"A {ending} file holds one field, and there are {len(names)}: {listing(names)}. "
            f"Name one, as in fields={names[:1]!r} (--field), or export to .npz."
        )
    for field in selection.fields:
        if cause := format.obstacle(selection, field):
            alone = "" if format.obstacle(replace(selection, fields=[field]), field) else " by itself"
            raise UsageError(
                f"A {ending} file cannot hold the field {field.name}, because {cause}. Nothing was written. "
                f"Export that field{alone} to {_other_ways(selection, field)}. "
                "To go on without it, name the others in fields= (--field)."
            )


def _other_ways(selection: ExportedRows, field: Field) -> str:
    def endings(file_for_each_row: bool) -> list[str]:
        alone = replace(selection, fields=[field], file_for_each_row=file_for_each_row)
        return [ending for ending in MODULES if not format_of(ending).obstacle(alone, field)]

    whole = endings(selection.file_for_each_row)
    by_row = [f"a file for each row, such as 'out/{{_row}}{ending}'" for ending in endings(True) if ending not in whole]
    *others, last = [*whole, *by_row[:1]] or ["a format of your own"]
    return f"{', '.join(others)} or {last}" if others else last


def _write_each_row(destination: ExportFolder, pattern: FilePattern, selection: ExportedRows) -> None:
    pattern.require_a_name_for_each_row()
    row_bytes = max(selection.store.row_bytes(field) for field in selection.fields)
    threads = max(1, min(max(_LEAST_THREADS, destination.storage.threads), int(_MOST_BYTES_AT_A_TIME / row_bytes)))

    def for_each_row(label: str, action: Callable[[str, ExportedRows], None]) -> None:
        done = parallel_map(lambda each: action(each[1], selection.only(each[0])), pattern.names(), threads, threads)
        with progress(label, selection.count) as show:
            for count, _ in enumerate(done, 1):
                show(count)

    for_each_row("checking", destination.require_free)
    for_each_row("exporting", destination.write)
