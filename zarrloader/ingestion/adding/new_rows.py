"""Finds out, by comparing values, which rows of an append's files the store does not have yet.

The list of sources has a hash of each source's first row. A file is read whole and compared with stored rows only if it
begins like a stored source, or if it has the identifier of a stored row. All other files are new.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from zarrloader.arrays import Array
from zarrloader.ingestion.adding.new_sources import ChangedFile
from zarrloader.ingestion.planned_files import FileHashes, PlannedFile, among, hash_field, hash_files, planned_files
from zarrloader.ingestion.prepare import PreparedIngest
from zarrloader.ingestion.record import RecordedSource, SourceRowRange
from zarrloader.ingestion.stored.erased_rows import about_erased
from zarrloader.ingestion.stored.identified_rows import identified_rows
from zarrloader.ingestion.stored.stored_sources import HashedRows, StoredSources
from zarrloader.storage.parallel import parallel_map
from zarrloader.text import listing, plural
from zarrloader.writing.stream import SAMPLING_MEMORY

_FILES_NAMED = 3


class NewRows:
    """Compares the files of an append with the store. Afterwards, each of ``files`` says which of its rows are new.

    ``changed`` has the files that differ from the stored source of the same name, by URL. With ``force``, no file is
    treated as a copy. The files named in ``suspect`` are always read whole, so that any damage shows now.
    """

    def __init__(
        self,
        prepared: PreparedIngest,
        stored: StoredSources,
        changed: Mapping[str, ChangedFile],
        force: bool,
        suspect: Collection[str] = (),
    ) -> None:
        self._prepared, self._stored, self._changed = prepared, stored, changed
        self._memory = prepared.geometry.settings.memory // 2
        self.files = planned_files(prepared)
        for file in self.files:
            if file.source.url in changed:
                file.changed = changed[file.source.url].code
        for url in changed.keys() - {file.source.url for file in self.files}:
            raise changed[url].refusal()

        self._hashed: dict[PlannedFile, FileHashes] = {}
        self._hash(
            file
            for file in self.files
            if stored.record.erased or file.source.url in changed or file.source.name in suspect
        )
        self._erased_rows = sum(file.rows - len(hashes.numbers) for file, hashes in self._hashed.items())
        for file, hashes in self._hashed.items():
            self._keep(file, hashes.numbers)
        if not force:
            candidates = self._candidates([file for file in self.files if file.new_rows])
            self._hash(candidates)
            self._match_samples({file: codes for file, codes in candidates.items() if file.is_a_sample})
            self._match_rows({file: codes for file, codes in candidates.items() if not file.is_a_sample})
        self._match_changed({file: file.changed for file in self.files if file.changed is not None})
        if not force:
            self._match_identifiers([file for file in self.files if file.new_rows and not file.is_a_sample])
            self._keep_longest([file for file in self.files if file.stored_parts and file.new_rows])

    @property
    def mask(self) -> Array | None:
        """A mask of the rows of the plan's stream that are added, or None if all of them are."""
        if not (partial := [file for file in self.files if file.new_rows < file.rows]):
            return None
        mask = np.ones(self._prepared.stream.rows, bool)
        for file in partial:
            mask[file.places] = file.is_new
        return mask

    @property
    def notices(self) -> Iterator[str]:
        sources = self._stored.record.sources
        known = [file for file in self.files if file.stored_parts]
        if copies := [file for file in known if not file.new_rows]:
            pairs = (f"{file.source.name} (as {sources[file.stored_parts[0].code].path})" for file in copies)
            yield (
                f"The rows of {plural(len(copies), 'file')} are stored already: {listing(pairs, _FILES_NAMED)}. "
                "To add them again, give --force (force=True)."
            )
        if grown := [f"{file.source.name} ({file.new_rows:,} of {file.rows:,})" for file in known if file.new_rows]:
            yield f"Only the rows that the repository lacks are taken from {listing(grown, _FILES_NAMED)}."
        if self._erased_rows:
            yield about_erased(self._erased_rows)

    def _hash(self, files: Iterable[PlannedFile]) -> None:
        unread = [file for file in files if file not in self._hashed]
        self._hashed |= hash_files(self._prepared, unread, self._stored, self._memory)

    @staticmethod
    def _keep(file: PlannedFile, numbers: Array, stored_parts: tuple[SourceRowRange, ...] = ()) -> None:
        file.is_new, file.stored_parts = np.zeros(file.rows, bool), stored_parts
        file.is_new[numbers] = True

    def _candidates(self, files: Sequence[PlannedFile]) -> dict[PlannedFile, list[int]]:
        """For each file whose first row is that of some stored sources, the codes of those sources."""
        record = self._stored.record
        sources = {code: source for code, source in enumerate(record.sources) if source.has_rows}
        # Few files need a look. A copy of a file that is one sample has the same size. Any other copy has the same
        # number of rows, unless rows were added or erased.
        sample_sizes = {source.size for source in sources.values() if _is_one_row(source)}
        counts = {source.rows for source in sources.values()}
        any_count = bool(record.erased) or any(source.parts and not _is_one_row(source) for source in sources.values())
        samples = [file for file in files if file.is_a_sample and file.source.size in sample_sizes]
        others = [
            file for file in files if not file.is_a_sample and (file.is_a_table or any_count or file.rows in counts)
        ]
        sizes, counts = {file.source.size for file in samples}, {file.rows for file in others}
        any_count = bool(others) and (any_count or any(file.is_a_table for file in others))
        by_first_row = self._stored.by_first_row(
            [
                code
                for code, source in sources.items()
                if any_count or source.rows in counts or (source.size in sizes and _is_one_row(source))
            ]
        )

        self._hash(samples)
        unread = [file for file in others if file not in self._hashed]
        threads = self._prepared.plan.sources[0].storage.threads
        first_rows = dict(zip(unread, parallel_map(self._first_row, unread, threads)))
        candidates = {}
        for file in (*samples, *others):
            first = first_rows[file] if file in first_rows else int(self._hashed[file].values[0])
            codes = by_first_row.get(first, [])
            if codes := codes if file.is_a_sample else [*codes, *by_first_row.get(None, [])]:
                candidates[file] = codes
        return candidates

    def _first_row(self, file: PlannedFile) -> int:
        hasher, row = self._stored.hasher, next(start for start, length in file.stretches if length)
        fields = [each for each in self._prepared.geometry.fields if each.name in hasher.fields]
        portion = self._prepared.stream.portion(fields, row, row + 1, SAMPLING_MEMORY)
        (slab,) = replace(portion, only_a_sample=True).slabs()
        return int(hasher.hashes(slab)[0])

    def _match_samples(self, candidates: Mapping[PlannedFile, list[int]]) -> None:
        """Skip the one-sample files that are stored.

        All fields must be equal, including those from paths and labels.
        """
        sources = self._stored.record.sources
        lists = {id(codes): codes for codes in candidates.values()}.values()  # equal samples share one list
        codes = sorted({code for codes in lists for code in codes if _is_one_row(sources[code])})
        found = self._stored.hashed_rows(codes, self._stored.whole_hasher)
        by_hash = {int(each.hashes[0]): code for code, each in reversed(found.items()) if len(each.rows)}
        for file in candidates:
            if (code := by_hash.get(int(self._hashed[file].whole[0]))) is not None:
                self._keep(file, np.zeros(0, np.int64), self._stored.parts(code))

    def _match_rows(self, candidates: Mapping[PlannedFile, list[int]]) -> None:
        """Skip the files that equal a source.

        Of a table that continues a source or is cut short, skip the shared rows.
        """
        pairs = self._with_equal_last_rows([(file, code) for file, codes in candidates.items() for code in codes])
        found = self._stored.hashed_rows(sorted({code for _, code in pairs}), self._stored.hasher)
        for file, code in pairs:
            ours, theirs = self._hashed[file], found[code]
            common = min(len(ours.values), len(theirs.hashes))
            may_match = file.is_a_table or len(ours.values) == len(theirs.hashes)
            is_better = len(ours.values) - common < file.new_rows
            if may_match and is_better and np.array_equal(ours.values[:common], theirs.hashes[:common]):
                self._keep(file, ours.numbers[common:], self._stored.parts_through(code, theirs.rows[common - 1]))

    def _with_equal_last_rows(self, pairs: list[tuple[PlannedFile, int]]) -> list[tuple[PlannedFile, int]]:
        """Keep the pairs whose last common rows are equal too.

        Many sources may begin alike, as simulations do, and one more row tells them apart without reading them whole.
        """
        # With erased rows, we cannot know which row is the last without reading all.
        if self._stored.record.erased:
            return pairs
        codes = {code for _, code in pairs}
        self._stored.look_up(codes)
        rows = {code: self._stored.rows(code) for code in codes}
        lasts = [min(file.rows, len(rows[code])) - 1 for file, code in pairs]
        wanted = np.array([rows[code][last] for (_, code), last in zip(pairs, lasts)], np.int64)
        theirs = self._stored.hasher.stored_hashes(self._stored.store, wanted)
        return [
            pair for pair, last, hashed in zip(pairs, lasts, theirs) if self._hashed[pair[0]].values[last] == hashed
        ]

    def _match_changed(self, codes: Mapping[PlannedFile, int]) -> None:
        """Handle the files that have a stored source's name, but not its content.

        Such a file must still have all the source's rows, or be a new file while the old one has been renamed.
        """
        found = self._stored.hashed_rows(list(codes.values()), self._stored.hasher)
        for file, code in codes.items():
            ours, theirs = self._hashed[file], found[code]
            hashes = theirs.hashes.copy()
            # The file may have been given the same corrections as the store, so those count as equal too.
            lost = ~among(hashes, ours.values)
            hashes[lost] = self._stored.hasher.stored_hashes(self._stored.store, theirs.rows[lost], corrected=True)
            is_stored = among(ours.values, hashes)
            shared = int(is_stored.sum())
            if not shared and (not len(theirs.rows) or self._has_a_new_name(code, theirs)):
                continue
            is_the_same = shared == len(ours.values) and np.array_equal(ours.values, theirs.hashes)
            if shared < len(theirs.rows) or (is_the_same and not self._stored.record.erased):
                raise self._changed[file.source.url].refusal(shared)
            if len(ours.values) - shared <= file.new_rows:
                self._keep(file, ours.numbers[~is_stored], self._stored.parts(code))

    def _match_identifiers(self, files: Sequence[PlannedFile]) -> None:
        """Skip each row that has a stored row's identifier and that row's values, whichever file it comes in."""
        if not files or (known := identified_rows(self._stored)) is None:
            return
        keys = hash_field(self._prepared, files, known.key, self._memory)
        named = {file: rows for file in files if ((rows := known.rows_with(keys[file])) >= 0).any()}
        self._hash(named)
        for file, rows in named.items():
            numbers, hashes, _ = self._hashed[file]
            is_new = np.ones(len(numbers), bool) if file.is_new is None else file.is_new[numbers]
            rows = rows[numbers]
            rows[np.isin(rows, rows[~is_new])] = -1  # a row that this very file has twice is stored twice
            is_stored = known.are_equal(rows, hashes)
            self._keep(file, numbers[is_new & ~is_stored], (*file.stored_parts, *known.parts(rows[is_stored])))

    def _keep_longest(self, grown: Sequence[PlannedFile]) -> None:
        """Of several files that continue a stored table with the same new rows, take only the longest."""
        kept: list[Array] = []
        for file in sorted(grown, key=lambda file: (-file.rows, file.changed is None)):
            hashes = self._hashed[file].values
            if any(np.array_equal(longer[: len(hashes)], hashes) for longer in kept):
                self._keep(file, np.zeros(0, np.int64), file.stored_parts)
                file.is_superseded = True
            else:
                kept.append(hashes)

    def _has_a_new_name(self, code: int, theirs: HashedRows) -> bool:
        """Whether another file has all of a source's rows, as it does after a log was renamed and a new one begun."""
        recorded = (source.parts for other, source in enumerate(self._stored.record.sources) if other != code)
        planned = (file.stored_parts for file in self.files if file.changed is None)
        parts = self._stored.parts_through(code, theirs.rows[-1])
        return any(_covers(others, parts) for others in (*recorded, *planned))


def _covers(parts: Sequence[SourceRowRange], wanted: Sequence[SourceRowRange]) -> bool:
    return all(
        any(part.code == each.code and part.start <= each.start and each.stop <= part.stop for part in parts)
        for each in wanted
    )


def _is_one_row(source: RecordedSource) -> bool:
    return (sum(part.stop - part.start for part in source.parts) or source.rows) == 1
