"""Which columns of a wide table are one matrix."""

from __future__ import annotations

import re
from collections.abc import Sequence

#: The field that they become.
FOLDED = "x"
_MOST_SINGLE_COLUMNS = 100
#: Columns that say which sample a row is, or what is to be predicted. They are never features by default.
_NO_FEATURE = re.compile(r"y|labels?|targets?|class|split|fold|index|(.*[_ .])?id|unnamed: 0|_row", re.IGNORECASE)


def is_a_feature(name: str) -> bool:
    return not _NO_FEATURE.fullmatch(name)


def to_fold(numeric: Sequence[str]) -> list[str]:
    """Of the names of all the columns that hold one number for each row. Empty where they are few."""
    if len(numeric) <= _MOST_SINGLE_COLUMNS:
        return []
    features = [name for name in numeric if is_a_feature(name)]
    return features if len(features) > len(numeric) / 2 else list(numeric)
