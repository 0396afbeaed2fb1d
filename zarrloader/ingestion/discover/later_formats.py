"""Zarr stores and tables, which are taken unasked only where there are no other data files."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from zarrloader.ingestion.discover.kinds import path_of
from zarrloader.sources.file import Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.zarr.folder import METADATA, as_one_source, is_a_repository
from zarrloader.storage.parallel import parallel_map
from zarrloader.tables.formats import COLUMNAR_ENDINGS, TEXT_ENDINGS
from zarrloader.text import natural_key

#: Spark's and Delta's own records, and what Hugging Face caches beside a saved data set.
_NO_DATA = re.compile(
    r"(^|/)(_delta_log|_spark_metadata|_temporary|_change_data)/|(^|/)cache-[0-9a-f]{16}[^/]*\.arrow$"
)


class Choice(NamedTuple):
    taken: list[Source]
    are_repositories: bool = False


def is_a_table(source: Source) -> bool:
    path = path_of(source)
    return without_compression(path.lower()).endswith((*COLUMNAR_ENDINGS, *TEXT_ENDINGS)) and not _NO_DATA.search(path)


def is_bookkeeping(source: Source) -> bool:
    return bool(_NO_DATA.search(path_of(source))) or path_of(source).endswith(("_SUCCESS", "_metadata"))


def is_text(table: Source) -> bool:
    return without_compression(path_of(table).lower()).endswith(TEXT_ENDINGS)


def gather_stores(files: list[Source], data_endings: tuple[str, ...]) -> tuple[list[Source], list[Source]]:
    """The Zarr stores among the files of one listing, and the files that are no part of any."""
    folders = {posixpath.dirname(file.key) for file in files if posixpath.basename(file.key) in METADATA}
    if not folders:
        return [], files
    inside, others = defaultdict(list), []
    for file in files:
        levels = file.key.split("/")
        top = next((above for depth in range(len(levels)) if (above := "/".join(levels[:depth])) in folders), None)
        if top is not None:
            inside[top].append((file.key, file.size, file.stamp, file.version))
        if top is None or file.key.lower().endswith(data_endings):
            others.append(file)
    return [as_one_source(files[0].storage, top, inside[top]) for top in sorted(inside, key=natural_key)], others


def choose(stores: Mapping[str, Source], tables: Mapping[str, Source]) -> Choice:
    """One kind. The others usually describe it, or are copies of it."""
    threads = next((store.storage.threads for store in stores.values()), 1)
    is_ours = dict(zip(stores, parallel_map(is_a_repository, stores.values(), threads)))
    if plain := [store for url, store in stores.items() if not is_ours[url]]:
        return Choice(plain)
    unpacked = [
        table
        for url, table in tables.items()
        if without_compression(url) == url or without_compression(url) not in tables
    ]
    loose = [table for table in unpacked if not table.inside] or unpacked
    if loose:
        return Choice([table for table in loose if not is_text(table)] or loose)
    return Choice(list(stores.values()), are_repositories=bool(stores))


def total_bytes(sources: Iterable[Source]) -> int:
    return sum(source.size for source in sources)
