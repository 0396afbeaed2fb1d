"""Finds the fields that tell one series from another, for a loader with ``sequence`` or ``offsets`` but no ``series``.

Without them, a sample could run from the end of one patient's recording into the start of the next patient's.
"""

from __future__ import annotations

import re

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.manifest.labels import read_labels, scalar_slabs, series_field
from zarrloader.manifest.split_view import SplitView
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.text import listing

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PARTITION = re.compile(r"([^/=]+)=[^/]*/")
#: A part of a path with one of these names says what a file holds, or which piece of a series it is. It does not
#: identify a series.
_NO_IDS = frozenset(
    {"label", "class", "kind", "split", "fold", "part", "shard", "chunk", "batch"}
    | {"year", "month", "week", "day", "hour", "date", "time"}
)
_ID_COLUMN = re.compile(r"(.*_)?id", re.IGNORECASE)
#: With n distinct ids, the series are taken to alternate if this share of the rows has the id of the row n before.
_TURN_SHARE = 0.9
#: The catalogue gives this stamp to a source that is not a file, but rows from `zarrloader.write`.
_WRITTEN = "written"


def default_series(split: SplitView, allowed: Array) -> tuple[str, ...]:
    """The names of the fields that identify a series: those that the manifest groups by, and ids that ingest found.

    ``allowed`` is a mask over the rows, and only those rows are looked at.
    """
    groups = [name for rule in split.manifest.document.current_rules for name in rule.group_fields]
    # With two sample axes, every file may number its series from 0, so the file is part of the series' identity.
    folded = (series, SOURCE_FILE) if (series := series_field(split.store)) else ()
    return tuple(dict.fromkeys([*groups, *folded, *_ids(split.store, allowed)]))


def require_one_file(split: SplitView, allowed: Array) -> None:
    """Refuse rows from several files, if no time, group or id says whether one file continues in the next."""
    store = split.store
    sources = store.sources()["sources"]
    present = np.zeros(len(sources), bool)
    for rows, codes in scalar_slabs(store, store.field(SOURCE_FILE), 0, len(allowed)):
        present[codes[allowed[rows]]] = True
    own = [sources[code] for code in np.flatnonzero(present)]
    files = dict.fromkeys("zarrloader.write" if each["stamp"] == _WRITTEN else each["path"] for each in own)
    if len(files) > 1:
        raise UsageError(
            f"The rows of {split.name!r} come from {len(files):,} files ({listing(files, 3)}), and no time, group or "
            "id says whether a sequence may run from one into the next. If each file is a series of its own, pass "
            f'series="{SOURCE_FILE}". If they are one series, pass series=False.'
        )


def _ids(store: Store, allowed: Array) -> list[str]:
    """The fields that look like ids of series: parts of the sources' paths, and columns such as ``user_id``."""
    record = store.sources()
    if all(source["stamp"] == _WRITTEN for source in record["sources"]):
        return []
    of_paths = {name for source in record["sources"] for name in _PARTITION.findall(source["path"])}
    for recipe in record["recipes"]:
        of_paths.update(recipe["path_fields"] or (), *map(_PLACEHOLDER.findall, recipe["fields"].values()))
    ids = []
    for name, field in store.fields.items():
        is_a_candidate = name.lower() not in _NO_IDS if name in of_paths else _ID_COLUMN.fullmatch(name)
        if not is_a_candidate or field.shape or field.layout == "ragged" or field.kind == "time":
            continue
        codes = read_labels(store, name).codes[: len(allowed)][allowed]
        distinct = int(np.count_nonzero(np.bincount(codes)))
        # An id that hardly repeats identifies rows, and not series.
        if 2 * distinct <= len(codes) and (name in of_paths or _holds_series(store, codes, distinct, allowed)):
            ids.append(name)
    return ids


def _holds_series(store: Store, codes: Array, distinct: int, allowed: Array) -> bool:
    """Whether a column's values alternate regularly, or each lie in one piece in each file.

    The id of a series does one of the two. Another id, such as a product's in a table of sales, does neither.
    """
    if np.mean(codes[distinct:] == codes[:-distinct]) >= _TURN_SHARE > np.mean(codes[1:] == codes[:-1]):
        return True
    files = store.slice(store.field(SOURCE_FILE), 0, len(allowed)).to_dense()[allowed]
    firsts = np.flatnonzero(np.concatenate([[True], (codes[1:] != codes[:-1]) | (files[1:] != files[:-1])]))
    return len(np.unique(np.stack([files[firsts], codes[firsts]]), axis=1).T) == len(firsts)
