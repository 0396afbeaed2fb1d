"""Reads and writes the immutable files under a repository's ``manifests/``.

Each version is one numbered JSON file. Long lists of rows or blocks go into compressed files beside it, which are named
by a digest of their content, so that versions share them.
"""

from __future__ import annotations

import builtins
import hashlib
import re
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import CannotList, ManifestError, Refused, UsageError
from zarrloader.manifest.increments import joined
from zarrloader.manifest.model import (
    ID,
    NAME,
    Document,
    Members,
    content_digest,
    document_with_digest,
    format_range,
    parse_range,
)
from zarrloader.manifest.parsing import parse_document, parse_json
from zarrloader.order.rowset import RowSet
from zarrloader.storage import Storage
from zarrloader.store.store import Store
from zarrloader.text import natural_key, suggest

DEFAULT = "default"
_VERSION_KEY = re.compile(r"manifests/([^/]+)/(\d{6,})\.json")
_MEMBERS_FILE = re.compile(r"[0-9a-f]{32}\.members(@\d{1,18})?")
_BLOCKS_FILE = re.compile(r"[0-9a-f]{32}\.blocks")
#: Longer lists go to files of their own, so that a manifest stays short enough to edit by hand.
_INLINE_RANGES = 200
_INLINE_BLOCKS = 100


def is_name(text: str) -> bool:
    return bool(re.fullmatch(NAME, text)) and text != "zarr.json"


def require_name(text: str, place: str) -> None:
    """Refuse a text that cannot name a manifest. ``place`` says in the error where the text was given."""
    if not (isinstance(text, str) and is_name(text)):
        raise UsageError(
            f"{place} takes a name without a version, made of letters, digits, dots, dashes and underscores. "
            f"{text!r} does not name a manifest."
        )


def parse_ref(ref: str) -> tuple[str, int | str | None]:
    """The name, and the version number or the id if there is one."""
    name, at, which = ref.partition("@")
    if is_name(name):
        if not at:
            return name, None
        if re.fullmatch("[0-9]+", which):
            return name, int(which)
        if re.fullmatch(ID, which):
            return name, which
    raise UsageError(
        f"{ref!r} does not name a manifest. Use NAME, NAME@VERSION such as default@3, NAME@ID with all 12 "
        "characters of the id, or the path of a .json file. A name has letters, digits, dots, dashes and underscores."
    )


class Versions:
    """The manifest files of one repository.

    They never change, so ``erased`` rows are removed from a version as it is read.
    """

    def __init__(self, storage: Storage, erased: RowSet | None = None) -> None:
        self.storage = storage
        self.erased = erased or RowSet.union([])

    @classmethod
    def of(cls, store: Store) -> Self:
        return cls(store.storage, RowSet.from_rows(store.erased))

    def list(self, name: str = "") -> dict[str, dict[int, float]]:
        """For each manifest, or only for ``name``: its version numbers in order, with the time of each commit.

        If the storage cannot be listed, as with some public buckets, the result has only ``name`` or default, and no
        times.
        """
        try:
            entries = self.storage.list(f"manifests/{name}".rstrip("/"))
        except CannotList:
            count = self._count_by_trying(name or DEFAULT)
            return {name or DEFAULT: dict.fromkeys(range(1, count + 1), 0.0)} if count else {}
        found: dict[str, dict[int, float]] = {}
        for key in sorted(entries, key=natural_key):
            if match := _VERSION_KEY.fullmatch(key):
                found.setdefault(match[1], {})[int(match[2])] = entries[key].modified
        return found

    def _count_by_trying(self, name: str) -> int:
        """Count a manifest's versions without listing, by a binary search.

        That works because their numbers have no gaps.
        """
        refused: list[int] = []

        def is_missing(version: int) -> bool:
            try:
                self.storage.read(_key(name, version))
            except FileNotFoundError:
                return True
            except Refused:  # S3 does not tell such a reader that a key is missing
                refused.append(version)
                return True
            return False

        beyond = 1
        while not is_missing(beyond):
            beyond *= 2
        first_missing = bisect_left(range(beyond), True, lo=beyond // 2 + 1, key=is_missing)
        if first_missing in refused:
            # A refusal could also mean that credentials have lapsed. So check that an existing key can be read, and
            # that this one still cannot.
            self.storage.read("zarr.json")
            if not is_missing(first_missing):
                return self._count_by_trying(name)
        return first_missing - 1

    def has(self, name: str) -> bool:
        return name in self.list(name)

    def latest(self, name: str) -> Document | None:
        numbers = self.list(name).get(name)
        return self.load(name, max(numbers)) if numbers else None

    def latest_before(self, document: Document, is_too_new: Callable[[Document], bool]) -> Document | None:
        """The latest version before ``document`` that is not too new.

        Every version after one that is too new must be so too.
        """
        earlier = [number for number in self.list(document.name)[document.name] if number < (document.version or 0)]
        count = bisect_left(earlier, True, key=lambda number: is_too_new(self.load(document.name, number)))
        return self.load(document.name, earlier[count - 1]) if count else None

    def resolve(self, ref: str) -> Document:
        """The version that a reference such as default@3 names. Raises, with a suggestion, if there is none."""
        name, which = parse_ref(ref)
        if document := self.find(name, which):
            return document
        known = self.list() | self.list(name)
        if name not in known:
            raise ManifestError(f"There is no manifest {name!r} in {self.storage.url}. {suggest(name, known)}")
        if isinstance(which, str):
            raise ManifestError(
                f"There is no {ref} in {self.storage.url}: no intact version of {name} has that id. "
                "Export it from the copy that has it, and give that file in place of the name, or commit it here."
            )
        raise ManifestError(f"There is no {ref}: the versions of {name} are 1 to {max(known[name])}.")

    def find(self, name: str, which: int | str | None) -> Document | None:
        """A version by its number or its id, or the latest if ``which`` is None.

        Returns None if there is no such version.
        """
        if isinstance(which, str):
            return self._latest_with_id(name, which)
        try:
            return self.latest(name) if which is None else self.load(name, which)
        except FileNotFoundError:
            return None

    def _latest_with_id(self, name: str, wanted: str) -> Document | None:
        for number in reversed(self.list(name).get(name, {})):
            try:
                # An increment has the digests of the whole, so its chain need not be read.
                found = {self._as_stored(name, number).id}
                if self.erased.count:
                    found.add(self.load(name, number).id)
            except (ManifestError, FileNotFoundError):
                continue  # one damaged version must not hide the others
            if wanted in found:
                return self.load(name, number)
        return None

    def load(self, name: str, version: int) -> Document:
        return self.without_erased(self.chain(name, version)[-1])

    def without_erased(self, stored: Document) -> Document:
        """The document with erased rows taken out of its splits.

        A split that has lost rows also loses its recorded epochs.
        """
        splits, epochs = dict(stored.splits), dict(stored.epochs)
        for split, entry in stored.splits.items() if self.erased.count else ():
            with suppress(ManifestError):  # a damaged split is reported to whoever reads it
                rows = _checked(stored, split, self._listed(stored, split))
                if (left := rows.without(self.erased)).count == rows.count:
                    continue
                epochs.pop(split, None)
                splits[split] = Members(rows=left.count, members=entry.members, sha256=left.digest)
        if splits == stored.splits:
            return stored
        return document_with_digest(
            stored.plain()
            | {"erased_epochs": stored.recorded_epochs}
            | {"splits": {split: entry.plain() for split, entry in splits.items() if entry.rows}}
            | {"epochs": {split: [record.plain() for record in records] for split, records in epochs.items()}}
        )

    def erased_from(self, name: str, version: int, split: str) -> RowSet:
        """The rows that a split had when it was committed, and has no more."""
        stored = self.chain(name, version)[-1]
        had = RowSet.union(
            self._listed(stored, own) for own in stored.splits if split == own or split not in stored.splits
        )
        return had.intersection(self.erased)

    def chain(self, name: str, version: int) -> builtins.list[Document]:
        """The whole documents from the last version that is stored whole, through increments, up to this one."""
        stored = self._as_stored(name, version)
        if stored.extends is None:
            return [stored]
        try:
            chain = self.chain(name, min(stored.extends, version - 1))
        except FileNotFoundError:
            missing = self.storage.name(_key(name, stored.extends))
            raise ManifestError(f"{stored.ref} builds on {missing}, which is missing. Restore it.") from None
        return [*chain, joined(chain[-1], stored)]

    def _as_stored(self, name: str, version: int) -> Document:
        key = _key(name, version)
        origin = self.storage.name(key)
        content = parse_json(self.storage.read(key), origin)
        intact = content.get("sha256") == content_digest(content)
        if not intact or (content.get("name"), content.get("version")) != (name, version):
            raise ManifestError(
                f"{origin} was altered after it was committed. Restore it, or move it out of the repository; "
                "to make a change, use `zarrloader manifest edit`."
            )
        return parse_document(content, origin)

    def was_edited(self, name: str) -> bool:
        """Whether any version came from a move, an exclusion or the commit of a file."""
        made_by_ingest = self._as_stored(DEFAULT, 1).rules
        for document in self.newest_first(name):
            # Formats 1 and 2 mark a committed file only by this message.
            if document.committed_from or document.message == "edit":
                return True
            written = (rule for rule in document.rules if rule.first_row == 0 and rule not in made_by_ingest)
            if any(rule.kind == "to" and not rule.places_all for rule in written):
                return True
        return False

    def newest_first(self, name: str) -> Iterator[Document]:
        """Yield every version as it is stored. An increment has only the rules that it adds."""
        return (self._as_stored(name, number) for number in reversed(self.list(name).get(name, {})))

    def discard(self, name: str, version: int) -> None:
        """Delete a version. This is only for an unpublished one, which no reader has been shown."""
        self.storage.delete([_key(name, version)])

    def create(self, document: Document) -> bool:
        """Write a version's file, and return True. Return False if another writer has taken its number."""
        assert document.version is not None
        return self.storage.create(_key(document.name, document.version), document.text().encode())

    def _put(self, name: str, kind: str, raw: bytes) -> str:
        """Store content under a name made from its digest, unless an intact copy is there, and return the name."""
        file = _file_name(raw, kind)
        try:
            self._get(name, file)
        except ManifestError:
            self.storage.write(f"manifests/{name}/{file}", zlib.compress(raw, 1))
        return file

    def _get(self, name: str, file: str) -> bytes:
        key = f"manifests/{name}/{file}"
        cause = "is damaged"
        try:
            raw = zlib.decompress(self.storage.read(key))
            if file == _file_name(raw, file.partition(".")[2]):
                return raw
        except FileNotFoundError:
            cause = "is missing"
        except zlib.error:
            pass
        raise ManifestError(
            f"{self.storage.name(key)}, part of the manifest {name}, {cause}. Restore it from a copy, "
            "or export the manifest and commit it again to compute it from its rules."
        )

    def put_members(self, name: str, members: RowSet, first_row: int = 0) -> Members:
        """Store a split's rows, and return its entry for the document.

        An increment lists only those from ``first_row`` on.
        """
        listed = members.from_row(first_row)
        ranges = listed.ranges(_INLINE_RANGES)
        if ranges is not None:
            text = ",".join(format_range(*pair) for pair in ranges)
        elif skipped := first_row // 8:
            text = f"{self._put(name, 'members', listed.bits[skipped:].tobytes())}@{8 * skipped}"
        else:
            text = self._put(name, "members", listed.bits.tobytes())
        return Members(rows=members.count, members=text, sha256=members.digest)

    def members(self, document: Document, split: str) -> RowSet:
        return _checked(document, split, self._listed(document, split).without(self.erased))

    def _listed(self, document: Document, split: str) -> RowSet:
        """The rows that a split's entry lists, including any that have been erased since."""
        ranges, files = parse_members(document.splits[split])
        in_ranges = RowSet.from_ranges(ranges)
        bits = np.zeros(max(len(in_ranges.bits), document.data.rows // 8 + 1), np.uint8)
        bits[: len(in_ranges.bits)] = in_ranges.bits
        for item in files:
            file, _, first_row = item.partition("@")
            own = np.frombuffer(self._get(document.name, file), np.uint8)
            place = bits[int(first_row or 0) // 8 :][: len(own)]
            place |= own[: len(place)]
        return RowSet(bits)

    def put_rows(self, rows: RowSet) -> builtins.list[str]:
        """Store some rows, and return the ranges or the file name by which a rule of any manifest can name them."""
        return self.put_members(DEFAULT, rows).members.split(",")

    def rows_in(self, file: str) -> RowSet:
        """The rows in a file that ``put_rows`` has written."""
        return RowSet(np.frombuffer(self._get(DEFAULT, file), np.uint8))

    def put_blocks(self, name: str, blocks: Array) -> str:
        """Store an epoch's order of blocks. Return the list itself as text if it is short, and else a file's name."""
        if len(blocks) <= _INLINE_BLOCKS:
            return ",".join(map(str, blocks.tolist()))
        return self._put(name, "blocks", np.diff(blocks, prepend=0).astype("<i8").tobytes())

    def blocks(self, name: str, text: str) -> Array:
        if _BLOCKS_FILE.fullmatch(text):
            return np.cumsum(np.frombuffer(self._get(name, text), "<i8"))
        return np.array(text.split(","), np.int64)


class DryVersions(Versions):
    """Gives long lists the names that they would have in the repository, and writes nothing."""

    def _put(self, name: str, kind: str, raw: bytes) -> str:
        return _file_name(raw, kind)


def _checked(document: Document, split: str, members: RowSet) -> RowSet:
    entry = document.splits[split]
    if (members.digest, members.count) != (entry.sha256, entry.rows):
        raise ManifestError(
            f"{document.ref}: the rows of {split!r} do not match their digest, so the manifest is damaged. "
            "Restore it from a copy, or export it and commit it again."
        )
    return members


def parse_members(entry: Members) -> tuple[list[tuple[int, int]], list[str]]:
    """The ranges and the files that a split lists."""
    items = entry.members.split(",")
    files = [item for item in items if _MEMBERS_FILE.fullmatch(item)]
    return [parse_range(item) for item in items if item not in files], files


def _file_name(raw: bytes, kind: str) -> str:
    return f"{hashlib.sha256(raw).hexdigest()[:32]}.{kind}"


def _key(name: str, version: int) -> str:
    return f"manifests/{name}/{version:06d}.json"
