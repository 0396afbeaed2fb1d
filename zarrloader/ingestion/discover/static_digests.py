"""Computes the digests by which a store remembers the files that gave only static variables.

No row comes from such a file, so the digest of its values is how an append or ``verify`` tells that it has changed.
"""

from __future__ import annotations

from contextlib import closing

import xxhash

from zarrloader.arrays import TEXT
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.sources.archives.unwrap import unwrapped
from zarrloader.sources.dense import read_whole
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.registry import read_contents
from zarrloader.store.store import Store

#: The key in a store's record of sources.
RECORD_KEY = "static_files"


def recorded_digests(store: Store | None) -> dict[str, str]:
    """Return the digests that a store has recorded, by file name."""
    return dict(store.sources().get(RECORD_KEY, {})) if store else {}


def header_of(source: Source) -> SourceFile:
    """Read the header of one source, with the default options."""
    source = unwrapped(source)
    return SourceFile(source, read_contents(source))


def digest_of(file: SourceFile) -> str:
    """Hash all the variables of a file. The file must be as its header describes it, not yet aligned or decoded."""
    digest = xxhash.xxh3_128()
    with closing(OpenSource(file.source)) as opened, opened.reporting_damage():
        for variable in sorted(file.contents.variables, key=lambda variable: variable.name):
            values = read_whole(opened, variable.data)
            packing = variable.encoding.packing_key() if variable.encoding else ""
            digest.update(repr((variable.name, values.shape, values.dtype.str, packing)).encode())
            digest.update(repr(values.tolist()).encode() if values.dtype == TEXT else values.tobytes())
    return digest.hexdigest()
