"""``CategoryCoder``, which maps texts to category codes in 20 bytes for each text, however long the texts are."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_128_digest

from zarrloader.arrays import Array
from zarrloader.store.schema import CODES

_MISSING_CODE = -1
#: Texts are kept only as digests. At 128 bits, no two texts will ever have the same one.
_DIGEST = np.dtype("S16")


class CategoryCoder:
    """Gives texts consecutive codes. Its arrays are replaced and never changed, so ``copy.copy`` makes a full copy."""

    def __init__(self) -> None:
        self._digests = np.empty(0, _DIGEST)  # sorted
        self._codes = np.empty(0, CODES)

    def __len__(self) -> int:
        return len(self._codes)

    def extend(self, texts: Iterable[str | None]) -> list[str]:
        """Give the next codes to the texts that have none yet, in their order, and return those texts."""
        distinct, digests = _digested(texts)
        places = np.searchsorted(self._digests, digests)
        known = self._digests.take(places, mode="clip") == digests if len(self) else np.zeros(len(digests), bool)
        new = np.flatnonzero(~known)
        if len(new):
            by_digest = np.argsort(digests[new])
            at = places[new][by_digest]
            self._codes = np.insert(self._codes, at, len(self) + by_digest)
            self._digests = np.insert(self._digests, at, digests[new][by_digest])
        return [distinct[number] for number in new.tolist()]

    def codes_of(self, values: Array) -> Array:
        """The code of each text, and -1 for None. Every text must have been given a code by ``extend``."""
        texts = values.tolist()
        distinct, digests = _digested(texts)
        codes: dict[str | None, int] = dict(
            zip(distinct, self._codes[np.searchsorted(self._digests, digests)].tolist())
        )
        codes[None] = _MISSING_CODE
        return np.fromiter(map(codes.__getitem__, texts), CODES, len(texts))


def _digested(texts: Iterable[str | None]) -> tuple[list[str], Array]:
    distinct = [text for text in dict.fromkeys(texts) if text is not None]
    digests = b"".join(xxh3_128_digest(text.encode(errors="surrogatepass")) for text in distinct)
    return distinct, np.frombuffer(digests, _DIGEST)
