"""Handles files whose values another source takes in, through HDF5 links or a virtual dataset.

Such a linked file, which the code calls a "part", must not be a source as well, or its rows would be stored twice.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.discover.names import absolute, relative
from zarrloader.ingestion.patterns import file_patterns
from zarrloader.ingestion.request import IngestRequest
from zarrloader.order.randomness import derive
from zarrloader.sources.protocol import Variable
from zarrloader.store.store import Store
from zarrloader.text import listing, plural

#: The key in a store's record of sources. Its value lists, for each linked file, the datasets that are taken from it.
RECORD_KEY = "parts"


def linked_datasets(inventory: Inventory, base: Store | None) -> dict[str, list[str]]:
    """Return the paths of the datasets that are taken from each linked file, by this ingest or by earlier ones."""
    known: Mapping[str, list[str]] = base.sources().get(RECORD_KEY, {}) if base else {}
    reached = {name: set(paths) for name, paths in known.items()}
    for source, contents in inventory.files:
        for variable in contents.variables:
            for part in variable.parts:
                if part.url != source.url:
                    reached.setdefault(relative(part.url, inventory.root), set()).add(part.path)
    return {name: sorted(paths) for name, paths in reached.items()}


def without_linked_files(inventory: Inventory, request: IngestRequest, base: Store | None) -> Inventory:
    """Leave out the files whose largest variable comes in through another source.

    The stamp of that other source is extended, so that it changes whenever a linked file does.
    """
    reached = linked_datasets(inventory, base)
    if not reached:
        return inventory
    chosen_by_name = bool(file_patterns(request.recipe.fields))
    kept: list[SourceFile] = []
    parts: list[SourceFile] = []
    for file in inventory.files:
        is_part = not chosen_by_name and _gives_its_largest(file, reached.get(file.source.name, ()))
        (parts if is_part else kept).append(file)
    if base is None and not kept:
        raise SourceError(f"{listing(file.source.url for file in parts)} take their values from one another. Name one.")
    if base is None and not request.recipe.fields:
        _refuse_to_lose_variables(parts, kept, reached, request)
    if base is not None and not chosen_by_name:
        _refuse_links_to_stored_files(kept, base)

    notices = inventory.notices
    if parts:
        names = listing((file.source.name for file in parts), 3)
        notices += (f"Passed over {plural(len(parts), 'file')} whose values come in through another file: {names}.",)
    return replace(inventory, files=tuple(map(_stamped_with_linked_files, kept)), notices=notices)


def _largest(file: SourceFile) -> Variable | None:
    return max(file.contents.variables, key=lambda variable: math.prod(variable.data.shape), default=None)


def _is_reached(variable: Variable, paths: Iterable[str]) -> bool:
    """Whether one of the linked ``paths`` is the variable, contains it or lies in it.

    An empty path is the whole file.
    """
    name = variable.name
    return any(not path or name == path or name.startswith(f"{path}.") or path.startswith(f"{name}/") for path in paths)


def _gives_its_largest(file: SourceFile, paths: Iterable[str]) -> bool:
    largest = _largest(file) if paths else None
    return largest is not None and _is_reached(largest, paths)


def _refuse_to_lose_variables(
    parts: list[SourceFile], kept: list[SourceFile], reached: Mapping[str, list[str]], request: IngestRequest
) -> None:
    """Stop if a linked file has other variables for each sample, such as labels, that the links do not take."""
    for part in parts:
        largest = _largest(part)
        rows = largest.data.shape[:1] if largest else ()
        others = [
            variable.name
            for variable in part.contents.variables
            if rows and variable.data.shape[:1] == rows and not _is_reached(variable, reached[part.source.name])
        ]
        if others:
            whole, apart = (replace(request, sources=tuple(f.source.url for f in files)) for files in (kept, parts))
            raise SourceError(
                f"Another source takes values from {part.source.url}, but not its {listing(others, 4)}. "
                "Ingesting both would give rows twice. Choose one:\n"
                f"  the files that refer to others:\n    {whole.command()}\n"
                f"  the files that they refer to:\n    {apart.command()}"
            )


def _refuse_links_to_stored_files(new: list[SourceFile], base: Store) -> None:
    record = base.sources()
    stored = {absolute(source["path"], record["root"]) for source in record["sources"] if source["rows"]}
    for file in new:
        largest = _largest(file)
        if largest and (held := [part.url for part in largest.parts if part.url in stored]):
            raise SourceError(
                f"{file.source.url} takes {largest.name} from {held[0]}, which the repository holds already, so its "
                "rows would come twice. Name only the new files."
            )


def _stamped_with_linked_files(file: SourceFile) -> SourceFile:
    """Add the linked files' stamps to the source's, so that a resumed ingest or an append notices if one changes."""
    stamps = sorted({f"{part.url} {part.stamp}" for variable in file.contents.variables for part in variable.parts})
    if not stamps:
        return file
    return file._replace(source=replace(file.source, stamp=f"{file.source.stamp}+{derive(*stamps)}"))
