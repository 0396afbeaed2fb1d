"""Tells from their names which columns of a table are features, and so may be stored side by side in one field."""

from __future__ import annotations

import re
from collections.abc import Sequence

#: The name of the field that the features of a wide table become.
MATRIX_FIELD = "x"
#: In ``--field``, this stands for the columns of numbers that no other field names.
OTHER_NUMBERS = "*"
#: The variable's name in a ``--field`` that names only files.
ONLY_VARIABLE = ""
#: A table with more numeric columns than this is wide, and its features become one matrix.
_MOST_SINGLE_COLUMNS = 100
#: The names of columns that say what is to be predicted, or where a row belongs.
_NO_FEATURE = re.compile(r"y|labels?|targets?|class|split|fold|index|unnamed: 0|_row", re.IGNORECASE)
#: Matches id, user_id, SK_ID_CURR and TransactionID. It does not match id_01, which is a numbered feature, or the gene
#: ARID.
_IDENTIFIER = re.compile(r"(?i:(.*[_ .])?id([_ .][a-z]+)?)|.*[a-z](Id|ID)")
_PANDAS_INDEX = re.compile(r"__index_level_(\d+)__")


def is_an_id(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name))


def is_a_feature(name: str) -> bool:
    return not (_NO_FEATURE.fullmatch(name) or is_an_id(name))


def columns_for_matrix(numeric: Sequence[str]) -> list[str]:
    """Choose which of a table's numeric columns become its matrix. The list is empty unless the table is wide."""
    if len(numeric) <= _MOST_SINGLE_COLUMNS:
        return []
    features = [name for name in numeric if is_a_feature(name)]
    return features if len(features) > len(numeric) / 2 else list(numeric)


def default_field_name(column: str) -> str:
    """A column's own name, except that pandas' unnamed index levels become index, index1 and so on."""
    return _PANDAS_INDEX.sub(lambda level: f"index{int(level[1]) or ''}", column)
