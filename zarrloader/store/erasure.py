"""What a catalogue records about erased rows, and the names that stand in for the files of such rows."""

from __future__ import annotations

import hashlib
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from zarrloader.arrays import Array


@dataclass(frozen=True)
class Erasure:
    """The record of all erases so far."""

    #: The differences between the ascending row numbers, as int64, deflated and in Base64.
    packed_rows: str = ""
    #: The digests of the conditions that chose rows to erase. Such a condition matches no row any more, and this record
    #: tells a repeated erase from a typing mistake.
    conditions: tuple[str, ...] = ()
    #: The digest that each rewritten shard had before, by key. Until the new shard is in place, readers accept the old
    #: one for the rows that are not erased.
    replaced: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def rows(self) -> Array:
        differences = zlib.decompress(b64decode(self.packed_rows)) if self.packed_rows else b""
        return np.cumsum(np.frombuffer(differences, "<i8"), dtype=np.int64)

    def with_rows(self, rows: Array) -> Erasure:
        if not len(rows):
            return self
        differences = np.diff(np.union1d(self.rows, rows), prepend=0).astype("<i8")
        return Erasure(b64encode(zlib.compress(differences.tobytes())).decode(), self.conditions, self.replaced)


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def hidden_name(name: str) -> str:
    """The text that replaces the name of a file whose rows are all erased. An append can still recognise the file."""
    return name if is_hidden(name) else f"<erased {digest_of(name)}>"


def is_hidden(name: str) -> bool:
    return name.startswith("<erased ") and name.endswith(">")
