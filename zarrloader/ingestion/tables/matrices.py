"""Which columns of a table lie side by side in one field."""

from __future__ import annotations

from collections.abc import Iterator

from zarrloader.errors import SourceError
from zarrloader.ingestion.guess.wide_tables import FOLDED, is_a_feature, to_fold
from zarrloader.ingestion.guess.words import is_surely_a_label
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.tables.requested import ONLY_VARIABLE, OTHER_NUMBERS, default_field
from zarrloader.store.store import Store
from zarrloader.tables.column_types import ColumnTypes
from zarrloader.tables.table import RequestedTypes
from zarrloader.text import listing, plural

#: With more single columns of numbers than this, a matrix is worth a hint.
_FEW_COLUMNS = 8
_MOST_FIELDS_IN_HINT = 3


def find_matrices(types: ColumnTypes, requested: RequestedTypes, base: Store | None) -> dict[str, list[str]]:
    """The columns of each, by the name of its variable."""
    names, named = types.names, requested.named
    found = {text: run for text in sorted(named - set(names)) if (run := _run(text, types))}
    elsewhere = {*named, *types.indexes, *(name for run in found.values() for name in run)}
    others = [name for name in types.numeric if name not in elsewhere]
    if OTHER_NUMBERS in named and OTHER_NUMBERS not in names and others:
        found[OTHER_NUMBERS] = others
    if not named or (FOLDED not in names and named & {FOLDED, ONLY_VARIABLE}):
        folded = to_fold(others) if base is None or named else _as_in_store(others, types, base)
        if folded:
            found[FOLDED if FOLDED in folded or FOLDED not in names else OTHER_NUMBERS] = folded
    return found


def _run(text: str, types: ColumnTypes) -> list[str]:
    """``f0..f79``. Empty if it is no such thing."""
    first, _, last = text.partition("..")
    if first not in types.names or last not in types.names:
        return []
    run = types.names[types.names.index(first) : types.names.index(last) + 1]
    if odd := sorted(set(run) - set(types.numeric), key=run.index):
        raise SourceError(f"{text} covers {listing(odd, 4)}, which holds no plain numbers. Narrow it.")
    return run


def _as_in_store(numeric: list[str], types: ColumnTypes, base: Store) -> list[str]:
    """Appended tables are folded as the first ones were, however many columns they have."""
    stored = base.features(FOLDED) if FOLDED in base.fields else None
    if stored is None or (FOLDED in types.names and FOLDED not in numeric):
        return []
    features = set(stored.tolist())
    return [
        name for name in numeric if name in features or (is_a_feature(name) and default_field(name) not in base.fields)
    ]


def require_stored_features(types: ColumnTypes, requested: RequestedTypes, base: Store) -> None:
    """A column that a stray cell has made text would otherwise only seem to be lacking."""
    others = set(types.names) - set(types.numeric)
    for field in base.fields if others and (not requested.named or OTHER_NUMBERS in requested.named) else ():
        features = base.features(field)
        if features is not None and (odd := [name for name in features.tolist() if name in others]):
            raise SourceError(
                f"{odd[0]} is a column of {field} in {base.storage.url}, and in the new tables it holds no plain "
                f"numbers{types.example_of_text(odd[0])}. Correct that, and leave missing ones empty."
            )


def describe(
    matrices: dict[str, list[str]], types: ColumnTypes, requested: RequestedTypes, request: IngestRequest
) -> Iterator[str]:
    """For a new store."""
    members = matrices.get(OTHER_NUMBERS if requested.named else next(iter(matrices), FOLDED))
    if not members:
        if not requested.named and len(types.numeric) > _FEW_COLUMNS:
            yield f"Each column becomes a field. One matrix loads much faster, as with:\n  {_hint(types, request)}"
        return
    which = f"{plural(len(members), 'column')} of numbers ({listing(members, 3)})"
    if not requested.named:
        yield f"{which} become the field {FOLDED}, with feature names."
        return
    in_fields = {*requested.named, *types.indexes, *(name for each in matrices.values() for name in each)}
    yield f"'*' stands for {which}."
    if left_out := [name for name in types.names if name not in in_fields]:
        described = (name + types.example_of_text(name) for name in left_out)
        yield f"'*' leaves out what holds no plain numbers: {listing(described, 8)}."
    if odd := [name for name in members if not is_a_feature(name)]:
        yield f"'*' includes {listing(odd, 4)}. If that is no feature, give it a field of its own."


def _hint(types: ColumnTypes, request: IngestRequest) -> str:
    apart = [name for name in types.names if not is_a_feature(name) or is_surely_a_label(name)][:_MOST_FIELDS_IN_HINT]
    if not any(map(is_surely_a_label, apart)):
        apart.append(types.names[-1])
    fields = {default_field(name): name for name in apart if name != FOLDED}
    return request.with_recipe(fields={FOLDED: OTHER_NUMBERS} | fields).command_to_redo()
