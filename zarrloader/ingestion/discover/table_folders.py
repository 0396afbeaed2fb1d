"""Finds the current files of a Delta table, or of a data set that Hugging Face saved to disk.

Such folders also hold outdated or cached files, and a log or a list says which files are "live". Reading all of them
would bring back deleted rows. Iceberg and Hudi tables are recognised only to be refused.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any
from urllib.parse import unquote

from zarrloader.errors import CannotList, Refused, SourceError, needs_extra
from zarrloader.ingestion.discover.kinds import listed_source
from zarrloader.sources.archives.unwrap import unwrapped
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.protocol import MOST_HEADER_BYTES
from zarrloader.storage import Storage, open_storage
from zarrloader.storage.parallel import parallel_map
from zarrloader.tables.formats import COLUMNAR_ENDINGS

_DELTA, _STATE, _SPLITS = "_delta_log", "state.json", "dataset_dict.json"
_NOT_READ = {"metadata": "an Iceberg table", ".hoodie": "a Hudi table"}
#: Matches the URL of a log or list. The groups are the table's folder, and the name of that log or list.
_RECORD = re.compile(
    r"(.*)/(_delta_log(?=/)|\.hoodie(?=/)|metadata(?=/[^/]*\.metadata\.json)|(?:state|dataset_dict)\.json$)", re.DOTALL
)
_COMMIT = re.compile(r"/_delta_log/[0-9]{20}\.")
#: Matches the folders between a table's folder and its files: partitions, and Iceberg's folder ``data``.
_BELOW_THE_TABLE = re.compile(r"(/data(?=/[^/]+=|$))?(/[^/]+=[^/]*)*$")


class TableFolders:
    """Remembers the tables that a listing has met, and drops the files that are no longer part of them."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        #: For each table's folder, the URLs of the files that hold its rows now.
        self.live: dict[str, set[str]] = {}
        #: The URLs of the folders that a Hugging Face data set lists as its splits.
        self.split_folders: set[str] = set()
        self._options = storage_options
        self._records: dict[tuple[str, str], dict[str, Source]] = defaultdict(dict)
        self._searched: set[str] = set()

    def live_files(self, listed: Sequence[Source], wanted: list[Source], is_whole: bool) -> list[Source]:
        """Return the ``wanted`` files that are live, or that belong to no such table.

        ``listed`` has all the files that were found. ``is_whole`` says that those are a whole folder, and then a live
        file that is not among them is an error.
        """
        tables = [file.url for file in wanted if (file.inside or file.key).lower().endswith(COLUMNAR_ENDINGS)]
        if not tables:
            return [file for file in wanted if not _COMMIT.search(file.storage.url + "/" + file.key)]
        storage, urls = listed[0].storage, {file.url for file in listed}
        for file in listed if listed[0].inside else [*listed, *self._records_around(storage, is_whole)]:
            if found := _RECORD.match(file.url):
                self._records[found[1], found[2]][file.url] = file
        folders = {url[: slash.start()] for url in tables for slash in re.finditer("/", url)}
        gone: set[str] = set()
        for (folder, kind), records in self._records.items():
            if folder in folders and (dead := self._read(folder, kind, records, tables)) is not None:
                gone |= {*records, *dead}
                listed_part = folder if listed[0].inside else max(folder, storage.url, key=len)
                for url in sorted(self.live.get(folder, urls) - urls) if is_whole else ():
                    if url.startswith(f"{listed_part}/"):
                        raise SourceError(f"{url} is missing, and its table lists it in {kind}. Restore the file.")
        return [file for file in wanted if file.url not in gone]

    def _records_around(self, storage: Storage, is_whole: bool) -> list[Source]:
        """Look for a table's log in and above this folder.

        A glob or a partition may cover the data and miss the log.
        """
        found = []
        for top in {storage.url, re.sub(r"(/[^/]+=[^/]*)+$", "", storage.url), _BELOW_THE_TABLE.sub("", storage.url)}:
            if top and top not in self._searched and not (is_whole and top == storage.url):
                self._searched.add(top)
                above = storage if top == storage.url else open_storage(top, self._options)
                with suppress(CannotList, Refused):
                    entries = {_STATE: above.stat(_STATE)}
                    for folder in (_DELTA, *_NOT_READ):
                        entries |= {} if above.stat(folder) and not above.remote else above.list(folder)
                    found += [listed_source(above, key, entry) for key, entry in entries.items() if entry]
        return found

    def _read(self, folder: str, kind: str, records: Mapping[str, Source], tables: list[str]) -> list[str] | None:
        """Read one table's log or list, and return the URLs below its folder that are not part of the table.

        Return None if ``records`` turn out to be unrelated files with the same names.
        """
        below = [url for url in tables if url.startswith(f"{folder}/")]
        if kind in _NOT_READ:
            raise SourceError(
                f"{folder} is {_NOT_READ[kind]}, which zarrloader does not read. Its Parquet files also hold deleted "
                "and replaced rows. Export it to a new Parquet folder, or give its rows to zl.write."
            )
        if kind == _SPLITS:
            splits = _json_of(*records.values()).get("splits")
            if not isinstance(splits, list):
                return None
            for absent in (split for split in splits if (f"{folder}/{split}", _STATE) not in self._records):
                raise SourceError(f"{folder}/{absent}/{_STATE} is missing, and {kind} lists that split. Restore it.")
            self.split_folders |= {f"{folder}/{split}" for split in splits}
            return [url for url in below if not url.startswith(tuple(f"{folder}/{split}/" for split in splits))]
        if folder not in self.live:
            paths = _delta_files(folder, records) if kind == _DELTA else _saved_shards(*records.values())
            if paths is None:
                return None
            self.live[folder] = {f"{folder}/{path}" for path in paths}
        own = below if kind == _DELTA else [url for url in below if url.rpartition("/")[0] == folder]
        return [f"{folder}/dataset_info.json", *(url for url in own if url not in self.live[folder])]


def _bytes_of(source: Source) -> bytes:
    with closing(OpenSource(unwrapped(source))) as file, file.reporting_damage():
        if file.size > MOST_HEADER_BYTES:
            raise SourceError(f"{source.url} is larger than the limit of {MOST_HEADER_BYTES >> 20} MB for a log file.")
        return file.bytes(0, file.size)


def _json_of(source: Source) -> dict[str, Any]:
    try:
        found = json.loads(_bytes_of(source))
    except (ValueError, RecursionError):
        raise SourceError(f"{source.url} is not valid JSON, so the table's files are not known. Restore it.") from None
    return found if isinstance(found, dict) else {}


def _saved_shards(source: Source) -> list[str] | None:
    """Return the data files that a Hugging Face ``state.json`` lists, or None if it is some other file."""
    state = _json_of(source)
    if state.get("_indices_data_files"):
        raise SourceError(
            f"{source.url} picks rows by a file of indices, which is not read. "
            "Load the data set with datasets.load_from_disk, and save it again."
        )
    with suppress(KeyError, TypeError):
        return [shard["filename"] for shard in state["_data_files"]]
    return None


def _delta_files(folder: str, log: Mapping[str, Source]) -> list[str] | None:
    """Return the paths of a Delta table's live files, or None if the log has no commit.

    deltalake reads a temporary copy of the log, so that it needs no credentials and works for a table in an archive.
    """
    if not any(map(_COMMIT.search, log)):
        return None
    with needs_extra("delta"):
        import deltalake
    import pyarrow

    last = log.get(f"{folder}/{_DELTA}/_last_checkpoint")
    first = f"{_json_of(last).get('version', 0) if last else 0:0>20}"
    # A checkpoint stands for all commits before it. Hidden files are checksums and unfinished commits.
    names = {url.removeprefix(f"{folder}/{_DELTA}/"): file for url, file in log.items()}
    needed = {name: file for name, file in names.items() if name >= first and "/." not in f"/{name}"}
    try:
        with tempfile.TemporaryDirectory() as copy:
            target, threads = open_storage(f"{copy}/{_DELTA}"), next(iter(log.values())).storage.threads
            list(parallel_map(lambda name: target.write(name, _bytes_of(needed[name])), needed, threads))
            table = deltalake.DeltaTable(copy)
            metadata, actions = table.metadata(), pyarrow.table(table.get_add_actions(flatten=False))
    except (deltalake.exceptions.DeltaError, OSError) as error:
        cause = str(error).replace(copy, folder).splitlines()[0]
        raise SourceError(f"The log of the Delta table {folder} cannot be read: {cause}. Restore it.") from None
    paths = [unquote(path) for path in actions["path"].to_pylist()]
    partitions = [f"/{column}=" for column in metadata.partition_columns]
    obstacles = {
        "column mapping": metadata.configuration.get("delta.columnMapping.mode", "none").lower() != "none",
        "deletion vectors": "deletion_vector" in actions.column_names and any(actions["deletion_vector"].to_pylist()),
        "files outside its folder": any(re.match(r"\w+:/|/|\.\./", path) for path in paths),
        "partitions that are no folders": any(key not in unquote(f"/{path}") for path in paths for key in partitions),
    }
    for obstacle in (name for name, is_there in obstacles.items() if is_there):
        raise SourceError(
            f"The Delta table {folder} has {obstacle}, which zarrloader does not read. Copy its rows to a new table, "
            "or give them to zl.write, as in zl.write(pyarrow.table(deltalake.DeltaTable(path).scan()), to)."
        )
    return paths
