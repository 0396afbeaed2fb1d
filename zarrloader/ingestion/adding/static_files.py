"""Separates the files that hold only static variables, such as a land mask, from the files that hold rows."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from zarrloader.errors import DamagedSource, SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.discover.names import named_from
from zarrloader.ingestion.discover.static_digests import digest_of, header_of, recorded_digests
from zarrloader.ingestion.guess.static_files import find_static_files
from zarrloader.ingestion.patterns import file_patterns, outline
from zarrloader.ingestion.recipe import Recipe
from zarrloader.sources import hdf5_signature
from zarrloader.sources.file import Source
from zarrloader.sources.netcdf import classic
from zarrloader.store.store import Store

#: At most this many of the files that no pattern names are opened to look for static variables.
_MOST_OPENED = 32


def with_static_files_apart(
    inventory: Inventory, passed_over: Sequence[Source], recipe: Recipe, base: Store | None
) -> Inventory:
    """The inventory with its static files moved from ``files`` to ``static_files``.

    The patterns of ``--field`` name only the files of the rows, so the files that they ``passed_over`` are searched
    too.
    """
    digests = recorded_digests(base)
    distinct = {id(contents): contents for _, contents in inventory.files}.values()
    if not digests and not any(each.named_axes for contents in distinct for each in contents.variables):
        return inventory
    unnamed = list(_headers(named_from(inventory.root, passed_over))) if file_patterns(recipe.fields) else []
    found = find_static_files(inventory, unnamed, recipe, digests if base else None)
    if not found:
        return inventory
    new, urls = [file for file in found if not _is_stored(file, digests)], {file.source.url for file in found}
    files = tuple(file for file in inventory.files if file.source.url not in urls)
    if new and not files:
        raise SourceError(
            f"{new[0].source.url} holds static variables, and no rows to append. Append it along with new rows, give "
            "it to add_fields as an xarray Dataset, or leave it out with --ignore."
        )
    return replace(
        inventory,
        files=files,
        static_files=tuple(new),
        stored_static_files=frozenset(urls - {file.source.url for file in new}),
        attributes={**inventory.attributes, **{file.source.url: file.contents.attributes for file in unnamed}},
    )


def _headers(sources: Sequence[Source]) -> Iterator[SourceFile]:
    """The headers of the files whose format has named dimensions, and whose names are not one of a numbered series."""
    endings = (*hdf5_signature.EXTENSIONS, *classic.FORMAT.extensions)
    possible = [source for source in sources if source.is_store or source.name.lower().endswith(endings)]
    outlines = Counter(outline(source.name) for source in possible)
    for source in [each for each in possible if outlines[outline(each.name)] == 1][:_MOST_OPENED]:
        with suppress(DamagedSource):  # the user did not ask for this file, so its damage is no error
            yield header_of(source)


def _is_stored(file: SourceFile, digests: dict[str, str]) -> bool:
    """Whether the store has this static file. Only its base name is compared, since its folder may have moved."""
    name = posixpath.basename(file.source.name)
    known = [digest for path, digest in digests.items() if posixpath.basename(path) == name]
    if known and digest_of(file) not in known:
        raise SourceError(
            f"{file.source.url} has changed since it was ingested: its static variables differ. Restore it, leave it "
            "out with --ignore, or ingest everything again with --overwrite."
        )
    return bool(known)
