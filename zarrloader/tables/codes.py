"""Assigns numbers to a column's categories, for a text column that ``--field`` lists in a matrix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.errors import SourceError
from zarrloader.store.erasure import digest_of
from zarrloader.text import natural_key

MOST_CATEGORIES = 30_000


class ColumnCodes(NamedTuple):
    """The codes of one column."""

    #: The code of each text that the tables have.
    of_text: dict[str, int]
    has_gaps: bool
    #: A digest of each category, in the order of the codes. The store records these for appends. It does not record the
    #: texts, because erasing a row would then have to remove them.
    digests: list[str]

    @property
    def dtype(self) -> DType:
        """The narrowest type that holds the codes, so that they do not widen the matrix."""
        return np.dtype(np.float32 if self.has_gaps else np.int16)

    def encode(self, texts: Array) -> Array:
        return np.array([self.of_text.get(text, np.nan) for text in texts.tolist()], np.float32).astype(self.dtype)


def assign_codes(column: str, blocks: Iterable[Array], declared: Sequence[str], earlier: Sequence[str]) -> ColumnCodes:
    """Number the texts in ``blocks`` as a categorical field would.

    The categories whose digests are in ``earlier`` keep their codes. The ``declared`` ones follow, and then the others
    in natural order.
    """
    texts: set[str | None] = set()
    for block in blocks:
        texts.update(block.tolist())
        if len(texts) + len(earlier) > 2 * MOST_CATEGORIES:
            break
    in_order = list(dict.fromkeys([*declared, *sorted((text for text in texts if text is not None), key=natural_key)]))
    digests = list(dict.fromkeys([*earlier, *map(digest_of, in_order)]))
    if len(digests) > MOST_CATEGORIES:
        raise SourceError(
            f"{column} has more than {MOST_CATEGORIES:,} different texts, which is the limit for codes in a matrix. "
            "Give it a --field of its own."
        )
    code_of = {digest: code for code, digest in enumerate(digests)}
    return ColumnCodes({text: code_of[digest_of(text)] for text in in_order}, None in texts, digests)
