"""What a catalogue remembers of erased rows."""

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
    """All erases so far."""

    #: The differences between the ascending row numbers, as int64, deflated and in Base64.
    packed_rows: str = ""
    #: The digests of the conditions that were erased by, which match nothing now and yet are no mistake.
    conditions: tuple[str, ...] = ()
    #: By key, the digest of each shard before it was rewritten. It serves for the other rows until it is replaced.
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
    """What stands for the name of a file whose rows are all erased. An append knows the file by it."""
    return name if is_hidden(name) else f"<erased {digest_of(name)}>"


def is_hidden(name: str) -> bool:
    return name.startswith("<erased ") and name.endswith(">")
