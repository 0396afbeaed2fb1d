"""Chooses which columns of a table are stored side by side in one 2-D field, which is called a matrix.

A matrix comes from a ``--field`` that lists columns (``a,b`` or ``f0..f79``) or says ``*``, and a wide table gets one
by default.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.store.store import Store
from zarrloader.tables.column_types import ColumnTypes
from zarrloader.tables.features import (
    MATRIX_FIELD,
    ONLY_VARIABLE,
    OTHER_NUMBERS,
    columns_for_matrix,
    is_a_feature,
    is_an_id,
)
from zarrloader.tables.table import RecordedChoices, RequestedTypes, TableFile
from zarrloader.text import EVALUATION_NAMES, is_training_name, listing, plural, suggest


class MatrixColumns:
    """The matrices of some tables.

    ``tables`` has the tables by the names of their files, and ``base`` is the store that is appended to, if any.

    Attributes
    ----------
    columns : dict
        The columns of each matrix, by the name of the matrix's variable.
    targets : list of str
        The columns that only the training tables have, or that look like the classes of a table without a header.
    """

    def __init__(
        self,
        tables: Mapping[str, TableFile],
        types: ColumnTypes,
        requested: RequestedTypes,
        base: Store | None,
        earlier: RecordedChoices,
    ) -> None:
        self._types, self._requested, self._base = types, requested, base
        names, named = types.names, requested.named
        listed = {text: members for text in sorted(named - set(names)) if (members := _listed(text, names))}
        elsewhere = {*named, *types.indexes, *(name for members in listed.values() for name in members)}
        types.require_no_stray_words(used := self._used(elsewhere))
        types.require_clear_commas(used)
        for text, members in listed.items():
            _require_fit_for_a_matrix(text, members, types)

        withheld = _only_in_training_tables(tables) if base is None else []
        self.targets = withheld or _class_columns(tables)
        # Training and test tables such as Kaggle's have an id. It is no feature, and would give away the test rows.
        apart = [*withheld, *filter(is_an_id, names)] if withheld else []
        self._left_out_columns = [name for name in names if name in apart or _left_out(name) in earlier]
        others = [name for name in types.numeric if name not in elsewhere]
        self.columns = dict(listed)
        if OTHER_NUMBERS in named and OTHER_NUMBERS not in names:
            self.columns[OTHER_NUMBERS] = [name for name in others if name not in self._left_out_columns]
        if not named or (MATRIX_FIELD not in names and named & {MATRIX_FIELD, ONLY_VARIABLE}):
            in_matrix = self._wide(others) if base is None or named else self._as_in_store(others, base)
            self.columns[MATRIX_FIELD if MATRIX_FIELD in in_matrix or MATRIX_FIELD not in names else OTHER_NUMBERS] = (
                in_matrix
            )
        self.columns = {variable: members for variable, members in self.columns.items() if members}
        if base is not None:
            self._require_stored_features(base)

    @property
    def remembered(self) -> RecordedChoices:
        """The columns that were left out, for the store. An appended training table has no test table to show them."""
        return {_left_out(name): "yes" for name in self._left_out_columns}

    def _used(self, named: set[str]) -> set[str]:
        """The columns that a field takes, or would take if they were numbers."""
        asked, names = self._requested.named, set(self._types.names)
        if not asked:
            return names
        if not asked & {OTHER_NUMBERS, ONLY_VARIABLE, *({MATRIX_FIELD} - names)}:
            return named
        return names if self._base is None else named | {name for _, name in _stored_features(self._base)}

    def _wide(self, numeric: list[str]) -> list[str]:
        """The columns of a wide table's default matrix."""
        targets = self.targets if self._base is None and not self._requested.named else []
        apart = {*self._left_out_columns, *targets, *self._requested.numbers}
        return [name for name in columns_for_matrix(numeric) if name not in apart]

    def _as_in_store(self, numeric: list[str], base: Store) -> list[str]:
        """The columns of the default matrix in an append.

        If the store has one, the new tables get it however narrow they are.
        """
        stored = base.features(MATRIX_FIELD) if MATRIX_FIELD in base.fields else None
        if stored is None or (MATRIX_FIELD in self._types.names and MATRIX_FIELD not in numeric):
            return []
        features, own_fields = set(stored.tolist()), self._requested.stored
        return [name for name in numeric if name in features or (is_a_feature(name) and name not in own_fields)]

    def _require_stored_features(self, base: Store) -> None:
        """Stop if a column of a stored matrix holds text in the new tables.

        It would otherwise be reported as absent.
        """
        named, taken = self._requested.named, {name for members in self.columns.values() for name in members}
        others = set(self._types.names) - set(self._types.numeric) - taken
        for field, name in _stored_features(base) if others and (not named or OTHER_NUMBERS in named) else ():
            if name in others:
                raise SourceError(
                    f"{name} is a column of {field} in {base.storage.url}, and in the new tables it holds no plain "
                    f"numbers{self._types.example_of_text(name)}. Correct that, and leave missing ones empty."
                )

    def notices(self) -> Iterator[str]:
        """Yield notices about which columns the matrix has. They are printed only for a new store."""
        named, types = self._requested.named, self._types
        members = self.columns.get(OTHER_NUMBERS if named else next(iter(self.columns), MATRIX_FIELD))
        if not members:
            return
        which = f"{plural(len(members), 'column')} of numbers ({listing(members, 3)})"
        if not named:
            yield f"{which} become the field {MATRIX_FIELD}, with feature names."
            if self.targets:
                targets = listing(self.targets, 4)
                yield f"{targets} looks like what is to be predicted, so it stays out of {MATRIX_FIELD}."
            return
        in_fields = {*named, *types.indexes, *(name for each in self.columns.values() for name in each)}
        yield f"'*' stands for {which}."
        if apart := [name for name in self._left_out_columns if name not in in_fields]:
            yield f"'*' leaves out ids, and what the test tables lack: {listing(apart, 8)}."
        if left_out := [name for name in types.names if name not in in_fields and name not in apart]:
            described = (name + types.example_of_text(name) for name in left_out)
            yield f"'*' leaves out what holds no plain numbers: {listing(described, 8)}."
        if odd := [name for name in members if not is_a_feature(name) or name in self.targets]:
            yield f"'*' includes {listing(odd, 4)}. If that is not a feature, give it a field of its own."


def _left_out(column: str) -> str:
    """The key under which the store records that a column was left out of the matrix."""
    return f"* leaves out {column}"


def _stored_features(base: Store) -> Iterator[tuple[str, str]]:
    """Yield the field and the name of every feature in a store."""
    for field in base.fields:
        if (features := base.features(field)) is not None:
            yield from ((field, name) for name in features.tolist())


def _listed(text: str, names: list[str]) -> list[str]:
    """The columns that ``f0..f79``, ``age,income`` or ``age,f0..f9`` lists. The result is empty for any other text."""
    parts = [
        part if part in names else part.strip() for part in ([text] if _column_range(text, names) else text.split(","))
    ]
    found = [[part] if part in names else _column_range(part, names) for part in parts]
    if not any(found):
        return []
    if not all(found):
        unknown = parts[found.index([])]
        raise SourceError(f"{text} lists {unknown!r}, which is not a column. {suggest(unknown, names)}")
    members = [name for each in found for name in each]
    if len(set(members)) < len(members):
        raise SourceError(f"{text} has {next(name for name in members if members.count(name) > 1)} twice. Remove one.")
    return members


def _column_range(text: str, names: list[str]) -> list[str]:
    first, _, last = text.partition("..")
    return names[names.index(first) : names.index(last) + 1] if first in names and last in names else []


def _require_fit_for_a_matrix(text: str, members: list[str], types: ColumnTypes) -> None:
    """Check that the listed columns hold numbers. A text column is allowed, as codes, only if it is listed by name."""
    numeric, by_name = set(types.numeric), {part.strip() for part in text.split(",")}
    for name in members:
        if name not in numeric and name not in by_name:
            raise SourceError(
                f"{text} covers {name}, which holds no plain numbers. "
                "Leave that column out of the range, or list it by name."
            )
        if name not in numeric and types.scalar_dtype(name) != TEXT:
            raise SourceError(f"{text} lists {name}, which holds neither numbers nor classes. Give it its own --field.")


def _only_in_training_tables(tables: Mapping[str, TableFile]) -> list[str]:
    """The columns that every training table has, and that some test or validation table lacks."""
    training = [table.columns for name, table in tables.items() if is_training_name(_in_words(name))]
    held_out = [table.columns for name, table in tables.items() if EVALUATION_NAMES & set(_in_words(name).split())]
    if not training or not held_out:
        return []
    in_all = [name for name in training[0] if all(name in columns for columns in training)]
    return [name for name in in_all if any(name not in columns for columns in held_out)]


def _in_words(path: str) -> str:
    """The words of a path in lower case, such as "my train csv" for "myTrain.csv"."""
    return " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path)).lower()


def _class_columns(tables: Mapping[str, TableFile]) -> list[str]:
    return list(dict.fromkeys(name for table in tables.values() for name in table.class_columns))
