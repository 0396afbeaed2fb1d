"""Which columns of a table are features, and may lie side by side in one field."""

from __future__ import annotations

import re
from collections.abc import Sequence

#: The field that a wide table's features become.
MATRIX_FIELD = "x"
#: In ``--field``: the columns of numbers that no other field names.
OTHER_NUMBERS = "*"
#: What a ``--field`` names that gives only files.
ONLY_VARIABLE = ""
_MOST_SINGLE_COLUMNS = 100
#: Columns that say what is to be predicted, or where a row belongs.
_NO_FEATURE = re.compile(r"y|labels?|targets?|class|split|fold|index|unnamed: 0|_row", re.IGNORECASE)
#: As in id, user_id, SK_ID_CURR and TransactionID, but not in id_01, which is a numbered feature, or in the gene ARID.
_IDENTIFIER = re.compile(r"(?i:(.*[_ .])?id([_ .][a-z]+)?)|.*[a-z](Id|ID)")
_PANDAS_INDEX = re.compile(r"__index_level_(\d+)__")


def is_an_id(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name))


def is_a_feature(name: str) -> bool:
    return not (_NO_FEATURE.fullmatch(name) or is_an_id(name))


def columns_for_matrix(numeric: Sequence[str]) -> list[str]:
    """Of the names of all the columns that hold one number for each row. Empty where they are few."""
    if len(numeric) <= _MOST_SINGLE_COLUMNS:
        return []
    features = [name for name in numeric if is_a_feature(name)]
    return features if len(features) > len(numeric) / 2 else list(numeric)


def default_field_name(column: str) -> str:
    return _PANDAS_INDEX.sub(lambda level: f"index{int(level[1]) or ''}", column)
