"""``ExportFolder``, which writes an export's files, and decides which existing files they may replace.

Without ``force``, a file is replaced only if it is an unchanged earlier export (see ``storage/marks.py``) and is none
of the repository's sources.
"""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import IO

from zarrloader.errors import StorageError, UsageError
from zarrloader.ingestion.record import SourceRecord
from zarrloader.results.export.formats import ExportFormat
from zarrloader.results.export.selection import ExportedRows
from zarrloader.storage import ObjectInfo, Storage, marks
from zarrloader.storage.draft_file import DraftFile
from zarrloader.storage.outputs import HOLDS_SOMETHING_ELSE, NOTHING_WRITTEN, obstacle_at
from zarrloader.store.store import Store

#: How often a file is examined again if it changes meanwhile. The ranks of one job may all be exporting to it.
_MOST_LOOKS = 20


class ExportFolder:
    def __init__(self, storage: Storage, format: ExportFormat, store: Store, force: bool) -> None:
        storage.require_writable()
        self.storage, self._format, self._store, self._force = storage, format, store, force

    def write(self, name: str, selection: ExportedRows) -> None:
        """Write a file whole or not at all. If a file with the same bytes exists, it is left as it is."""
        self._require_apart_from_npy_sources(name)
        if self._format.has_mark:
            self._is_written(name, None)  # a file that is in the way stops the export before the work
        with DraftFile(self.storage, name) as draft:
            if not self._is_written(name, self._filled(draft, selection)):
                draft.publish()

    def require_free(self, name: str, selection: ExportedRows) -> None:
        """Raise the error that ``write`` would raise, without writing the file."""
        if self._is_written(name, None) is None:
            with DraftFile(self.storage, name) as draft:
                self._is_written(name, self._filled(draft, selection))

    def _filled(self, draft: DraftFile, selection: ExportedRows) -> IO[bytes]:
        self._format.write(selection, draft.file)
        if self._format.has_mark:
            marks.complete_mark(draft.file)
        return draft.file

    def _is_written(self, name: str, new: IO[bytes] | None) -> bool | None:
        """Whether the file already has the ``new`` bytes. Raises if it has other bytes and must not be replaced.

        If ``new`` is None, the answer may be None too, which means that only the new bytes can decide.
        """
        path = self.storage.name(name)
        if not self.storage.remote and (cause := obstacle_at(path, self._force)):
            raise StorageError(f"{path} {cause}")
        cause = HOLDS_SOMETHING_ELSE
        for _ in range(_MOST_LOOKS):
            if (entry := self.storage.stat(name)) is None or (self._force and new is None):
                return False
            with suppress(FileNotFoundError), self.storage.open(name) as old:
                is_as_long = new is not None and new.seek(0, os.SEEK_END) == entry.size
                if new and is_as_long and marks.are_equal(old.read, marks.reader_of(new), entry.size):
                    return True
                if self._force:
                    return False
                is_ours = self._format.has_mark and marks.is_unchanged_export(old.read, entry.size)
                if is_ours and not self._is_a_source(os.path.basename(name), entry.size):
                    return False
                if new is None and (is_ours or not self._format.has_mark):
                    return None
                if is_ours:
                    cause = f"is one of the sources of {self._store.storage.url}, {NOTHING_WRITTEN}"
            if _is_the_same(self.storage.stat(name), entry):
                break
        raise StorageError(f"{path} {cause}")

    def _require_apart_from_npy_sources(self, name: str) -> None:
        """Ingest recognises every other export. An append would store a ``.npy`` file's rows again, test rows too."""
        path = self.storage.name(name)
        if name.lower().endswith(".npy") and not self._force and os.path.dirname(path) in self._npy_source_folders:
            raise UsageError(
                f"{path} would lie among the .npy sources of {self._store.storage.url}, where an append would take "
                "it for new rows. Export to another folder or to .npz, or pass force=True (--force)."
            )

    @cached_property
    def _npy_source_folders(self) -> set[str]:
        """The folders that have several. A single file was probably ingested by its name."""
        record = SourceRecord.of(self._store)
        paths = (os.path.join(record.root, source.path) for source in record.sources)
        counts = Counter(os.path.dirname(path) for path in paths if path.lower().endswith(".npy"))
        return {folder for folder, count in counts.items() if count > 1}

    def _is_a_source(self, name: str, size: int) -> bool:
        return not self._sources.isdisjoint([(name, size), (name, None)])

    @cached_property
    def _sources(self) -> set[tuple[str, int | None]]:
        """The base name and the size of each source, since its folder may have moved. A label table's size is None."""
        record = SourceRecord.of(self._store)
        tables = [(table, None) for recipe in record.recipes for table in recipe.labels]
        files = [(source.path, source.size) for source in record.sources]
        return {(os.path.basename(path), size) for path, size in (*files, *tables)}


def _is_the_same(now: ObjectInfo | None, before: ObjectInfo) -> bool:
    return now is not None and now.version == before.version
