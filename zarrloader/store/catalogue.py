"""The catalogue: the JSON document that describes one committed state of a store.

A catalogue lists the fields, their arrays and every shard's digest. Its file is named by its own digest and never
changes. The root ``zarr.json`` names the current catalogue, so replacing the root is what commits a change.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zarrloader.errors import CannotList, StoreError
from zarrloader.storage import Storage
from zarrloader.store.codecs import Codec
from zarrloader.store.description import Description
from zarrloader.store.erasure import Erasure
from zarrloader.store.layouts import layout_of
from zarrloader.store.lease import PATIENCE_SECONDS, current_holder
from zarrloader.store.schema import EDITIONS, ArraySpec, Field, RaggedTiles, Shard
from zarrloader.store.staging import COMMITTING, is_being_written

#: The format that is written. All earlier ones are read.
FORMAT = 3
ROOT = "zarr.json"
DOCUMENTS, MANIFESTS = "_catalogue", "manifests"
#: The file with the data id that an append or a change of fields is about to commit.
UNPUBLISHED = f"{DOCUMENTS}/appending"
_POLL_SECONDS = 0.1
#: The keys that a catalogue's document has only if they are not empty.
_OPTIONAL_KEYS = ("given_types",)
_GROUP: dict[str, Any] = {"zarr_format": 3, "node_type": "group", "attributes": {}}


class Snapshot(NamedTuple):
    """The number of rows and the data id after an ingest, an append or a change of fields."""

    rows: int
    id: str


class EarlierCatalogue(NamedTuple):
    """A catalogue that is kept because the next commit changed its fields. Older manifest versions are read with it."""

    #: How many snapshots its history has.
    snapshots: int
    key: str


@dataclass(frozen=True)
class Catalogue:
    """One committed state: its fields, their arrays by path, and the ``history`` of states that led to it."""

    fields: dict[str, Field]
    arrays: dict[str, ArraySpec]
    chunk_rows: int
    shard_rows: int
    history: tuple[Snapshot, ...]
    sources: str  # key of the document that lists the sources and how they were read
    #: The fields that were added or replaced after their rows were written. Their values are in no source file.
    added: tuple[str, ...] = ()
    #: The integer or boolean type in which an added field's values came. Missing rows may have made the field float64.
    given_types: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The catalogues from before each change of fields, oldest first.
    earlier: tuple[EarlierCatalogue, ...] = ()
    #: The arrays that have been replaced, and that only the ``earlier`` catalogues still use.
    retired: tuple[ArraySpec, ...] = ()
    erasure: Erasure = dataclasses.field(default_factory=Erasure)
    #: Axes, attributes and static arrays. The static arrays that are not scalars are also listed in ``arrays``.
    description: Description = dataclasses.field(default_factory=Description)
    #: The format and the key of a catalogue that was read from storage. ``dataclasses.replace`` resets this to None.
    stored_as: tuple[int, str] | None = dataclasses.field(default=None, init=False, compare=False)

    @property
    def format(self) -> int:
        return self.stored_as[0] if self.stored_as else FORMAT

    @cached_property
    def key(self) -> str:
        return self.stored_as[1] if self.stored_as else document_key(self.encode())

    @property
    def every_array(self) -> tuple[ArraySpec, ...]:
        return (*self.arrays.values(), *self.retired)

    def next_edition(self, name: str) -> int:
        """The edition for new arrays of this name. It is one that no array has had, so nothing is overwritten."""
        return 1 + max((spec.edition for spec in self.every_array if spec.path.partition("/")[0] == name), default=-1)

    def with_shards_of(self, later: Catalogue) -> Catalogue:
        """This earlier catalogue, updated with the shards that erases have rewritten since it was committed."""
        if later.erasure == self.erasure:
            return self
        rewritten = {(spec.path, spec.edition): spec for spec in later.every_array}
        arrays = {}
        for path, spec in self.arrays.items():
            now = rewritten[path, spec.edition]
            digests = now.value_digests[: len(spec.value_digests)]
            arrays[path] = replace(spec, shards=now.shards[: len(spec.shards)]).with_value_digests(digests)
        return replace(self, arrays=arrays, erasure=later.erasure)

    def encode(self) -> bytes:
        return _encode_json(
            {
                "fields": list(map(_encode_field, self.fields.values())),
                "arrays": list(map(_encode_array, self.arrays.values())),
                "chunk_rows": self.chunk_rows,
                "shard_rows": self.shard_rows,
                "history": [snapshot._asdict() for snapshot in self.history],
                "sources": self.sources,
                "added": self.added,
                "earlier": [earlier._asdict() for earlier in self.earlier],
                "retired": list(map(_encode_array, self.retired)),
                "erasure": asdict(self.erasure),
                "description": self.description.encode(),
            }
            | {key: value for key in _OPTIONAL_KEYS if (value := getattr(self, key))}
        )

    @classmethod
    def decode(cls, data: dict[str, Any]) -> Catalogue:
        def typed(item: dict[str, Any]) -> dict[str, Any]:
            return item | {"shape": tuple(item["shape"]), "dtype": np.dtype(item["dtype"])}

        def array(item: dict[str, Any]) -> ArraySpec:
            shards = tuple(Shard(*shard) for shard in item["shards"])
            parts: dict[str, Any] = {"dims": tuple(item["dims"]), "codec": Codec(**item["codec"]), "shards": shards}
            if tiles := item.get("ragged_tiles"):
                parts["ragged_tiles"] = RaggedTiles(**tiles | {"digests": tuple(tiles["digests"])})
            parts["tile"] = tuple(item.get("tile", ()))
            return ArraySpec(**typed(item) | parts)

        erasure = data.get("erasure", {})
        return cls(
            {item["name"]: Field(**_earlier_variant(item) | typed(item)) for item in data["fields"]},
            {item["path"]: array(item) for item in data["arrays"]},
            data["chunk_rows"],
            data["shard_rows"],
            tuple(Snapshot(**item) for item in data["history"]),
            data["sources"],
            tuple(data.get("added", ())),
            data.get("given_types", {}),
            tuple(EarlierCatalogue(**item) for item in data.get("earlier", ())),
            tuple(map(array, data.get("retired", ()))),
            Erasure(**erasure | {"conditions": tuple(erasure.get("conditions", ()))}),
            Description.decode(data.get("description", {})),
        )

    def metadata(self) -> dict[str, bytes]:
        """The content of every ``zarr.json``, by key. The root comes last, because writing it is the commit."""
        nodes = {MANIFESTS: _GROUP, DOCUMENTS: _GROUP}
        for path, spec in self.arrays.items():
            if "/" in path:
                nodes[path.split("/")[0]] = _GROUP
            if spec.edition:
                nodes[EDITIONS] = _GROUP
            nodes[path] = spec.zarr()
        for field in self.fields.values():
            if attributes := layout_of(field).group_attributes(self.history[-1].rows):
                if tile := self.arrays[layout_of(field).arrays[0].path].tile:
                    attributes["tile"] = tile
                nodes[field.name] = _GROUP | {"attributes": {"zarrloader": attributes}}
        attributes = self.description.publish(nodes)
        root = _GROUP | {
            "attributes": attributes | {"zarrloader": {"format": self.format, "catalogue": self.key}},
            "consolidated_metadata": {
                "kind": "inline",
                "must_understand": False,
                "metadata": dict(sorted(nodes.items())),
            },
        }
        return {f"{path}/{ROOT}": _encode_json(node) for path, node in nodes.items()} | {ROOT: _encode_json(root)}


def _earlier_variant(item: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 record no ``variant``. Their images of the decoding "pixels" were always decoded by Pillow."""
    return {"variant": "pillow"} if item.get("decoding") == "pixels" else {}


def _encode_field(field: Field) -> dict[str, Any]:
    members = asdict(field) | {"dtype": field.dtype.name}
    del members["axes"]  # the description has them
    return members


def _encode_array(spec: ArraySpec) -> dict[str, Any]:
    # The shards are added afterwards, because `asdict` would copy each of them.
    members = asdict(replace(spec, shards=())) | {"dtype": spec.dtype.name, "shards": spec.shards}
    del members["holds_tiles"]  # never true of an array as the catalogue lists it
    return members | {"ragged_tiles": spec.ragged_tiles and spec.ragged_tiles._asdict()}


def data_id(fields: dict[str, Field], arrays: dict[str, ArraySpec]) -> str:
    """A digest of the stored values. It does not depend on codecs, workers, the location or static arrays."""
    arrays = {path: spec for path, spec in arrays.items() if "/" in path or path in fields}
    described: list[Any] = [
        [[field.name, field.shape, field.layout, field.decoding or field.kind] for field in fields.values()],
        [[path, a.shape, a.dtype.name, a.value_digests] for path, a in sorted(arrays.items())],
    ]
    # Editions count too, so that no id comes twice in a history, even if a field gets its old values back.
    if editions := [[path, a.edition] for path, a in sorted(arrays.items()) if a.edition]:
        described.append(editions)
    return hashlib.sha256(_encode_json(described)).hexdigest()[:32]


def _encode_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def encode_long_json(value: Any) -> bytes:
    """Encode a large value in about twice the memory of the result. Dataclasses become JSON objects, one at a time."""
    return json.dumps(value, separators=(",", ":"), default=_members).encode()


def _members(item: Any) -> dict[str, Any]:
    return {name: getattr(item, name) for name in item.__dataclass_fields__}


def document_key(data: bytes) -> str:
    return f"{DOCUMENTS}/{hashlib.sha256(data).hexdigest()[:32]}.json"


def read_document(storage: Storage, key: str) -> dict[str, Any]:
    """Read a catalogue or a list of sources, and check its content against the digest in its name."""
    try:
        for _ in range(3):
            if document_key(data := storage.read(key)) == key:
                return json.loads(data)
        cause = "is damaged"
    except FileNotFoundError:
        cause = "is missing"
    raise StoreError(f"The catalogue {storage.name(key)} {cause}. Restore it from a copy, or ingest again.")


def read_root(storage: Storage) -> dict[str, Any] | None:
    """The ``zarrloader`` attribute of the root ``zarr.json``, or None if either does not exist."""
    try:
        data = storage.read(ROOT)
    except FileNotFoundError:
        return None
    try:
        ours = json.loads(data).get("attributes", {}).get("zarrloader")
        if ours is None or ours["format"] > FORMAT or isinstance(ours["catalogue"], str):
            return ours
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise StoreError(f"{storage.name(ROOT)} is damaged. Restore it from a copy, or ingest into a new folder.")


def _root_once_finished(storage: Storage) -> dict[str, Any] | None:
    """Read the root of a repository that another process may still be creating.

    A writer that has begun to commit is waited for until it has finished, and any other writer for a few seconds.
    """
    deadline = time.monotonic() + PATIENCE_SECONDS
    with suppress(CannotList):
        while (holder := current_holder(storage)) and not holder.is_this_thread:
            if root := read_root(storage):
                return root
            if time.monotonic() > deadline and storage.stat(COMMITTING) is None:
                break
            time.sleep(_POLL_SECONDS)
    return read_root(storage)  # the writer may have finished since the caller looked


def read_catalogue(storage: Storage) -> Catalogue:
    """The current catalogue. If there is none, the error says whether the repository is unfinished or absent."""
    root = read_root(storage) or _root_once_finished(storage)
    if root is None:
        if is_being_written(storage):
            raise StoreError(
                f"{storage.url} is unfinished: an ingest is running there or was interrupted. "
                "Run the same ingest command again to finish it."
            )
        where = "the path, and that the bucket exists" if storage.remote else "the path"
        raise StoreError(
            f"There is no zarrloader repository at {storage.url}. Check {where}, "
            "or make one with `zarrloader ingest SOURCE --to REPO`."
        )
    if not 1 <= root["format"] <= FORMAT:
        raise StoreError(
            f"{storage.name(ROOT)} has store format {root['format']}, and this release reads up to format {FORMAT}. "
            "Upgrade zarrloader."
        )
    try:
        catalogue = Catalogue.decode(read_document(storage, root["catalogue"]))
    except StoreError:
        if read_root(storage) == root:
            raise
        return read_catalogue(storage)  # a writer has committed between our two reads
    object.__setattr__(catalogue, "stored_as", (root["format"], root["catalogue"]))
    return catalogue


def why_unreadable(storage: Storage, opened: Catalogue, may_be_erased: bool = False) -> str | None:
    """A message that says why the ``opened`` state can no longer be read, such as that it was overwritten.

    The result is None if that state is still there, even if rows or fields have been added since. With
    ``may_be_erased``, it is also None if rows have been erased since.
    """
    root = read_root(storage)
    if root is None and not is_being_written(storage):
        return f"{storage.url} has been moved or deleted since it was opened. Open it again where it is now."
    if root is not None:
        if root.get("catalogue") == opened.key:
            return None
        now = read_catalogue(storage)
        if opened.history[-1] in now.history:
            if now.erasure != opened.erasure and len(now.erasure.rows) >= len(opened.erasure.rows):
                erased = f"Rows have been erased from {storage.url} since it was opened. Open it again for the others."
                return None if may_be_erased else erased
            if len(now.history) > len(opened.history):
                return None
    return f"{storage.url} has been overwritten since it was opened. Open it again to read the new data."
