"""Runs ``add_fields`` from start to finish. ``map`` commits its results through this module too.

The given values are first put in row order (``given_rows.py``). Under the lease they are compared with any stored field
of their name, merged with the values that stay, and written as a new edition of the field.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, spans
from zarrloader.casting import NUMBER_KINDS, Cast
from zarrloader.errors import Outdated, ReadAgain, SourceError
from zarrloader.ingestion.objects.given_rows import GivenValues, receive, require_possible_names
from zarrloader.ingestion.objects.stored_values import difference_from_stored, require_stored
from zarrloader.ingestion.plan.agreement import described
from zarrloader.ingestion.plan.appending import stored_spec
from zarrloader.manifest.appending import reconcile_manifests
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.draft import describe, fields_used_by
from zarrloader.media import base_decoding
from zarrloader.media.images import PICTURES
from zarrloader.media.masks import masks_by_picture, require_aligned
from zarrloader.rows import Rows, Streamed, concatenate
from zarrloader.rows.streamed import is_large
from zarrloader.storage import Storage
from zarrloader.store.after_commit import after_commit
from zarrloader.store.large_rows import take_or_stream
from zarrloader.store.layouts.base import Layout
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode, Transaction
from zarrloader.text import listing, notice, plural
from zarrloader.writing.commit import commit_fields
from zarrloader.writing.describing import Describer
from zarrloader.writing.executors import Executors
from zarrloader.writing.geometry import geometry_for_added_fields, laid_out
from zarrloader.writing.in_process import IterableStream, slab_spans
from zarrloader.writing.shards import write_shards
from zarrloader.writing.specs import FieldSpec, TextAs
from zarrloader.writing.spool import InRowOrder, NumberedRows, Spool, within
from zarrloader.writing.stream import Slab

_MEMORY = 1 << 30


def add_fields(opened: Store, data: Any, rows: Any, may_replace: bool) -> Store:
    """Return the store that has the values. Row numbers refer to ``opened``, even if rows were appended since."""
    opened.storage.require_writable()
    # A model may take hours to make its batches, so the lease is taken only once all of them have arrived.
    with Spool(_MEMORY, opened.storage.scratch()) as spool:
        given = receive(data, rows, opened, may_replace, spool)
        with Executors() as executors, transaction_for_fields(opened.storage) as transaction:
            opened.require_in_place()
            changed = commit_given(transaction, given, spool, may_replace, executors)
    if same := [spec.name for spec in given.specs if spec.name not in changed]:
        notice(f"The values of {listing(same)} are those that are stored, so nothing was changed there.")
    if transaction.committed is None:
        return opened.newest()
    with after_commit("opening the repository with its cache"):
        return opened.newest()
    return transaction.committed


@contextmanager
def transaction_for_fields(storage: Storage) -> Iterator[Transaction]:
    """Enter a transaction for adding fields, after any other such call has finished.

    The ranks of one job all bring the same values, so each waits its turn and then continues from the newest state.
    """
    with ExitStack() as stack:
        transaction = None
        while transaction is None:
            with suppress(Outdated):
                transaction = stack.enter_context(Transaction(storage, Mode.ADD_FIELDS, purpose="add_fields"))
        yield transaction


def commit_given(
    transaction: Transaction, given: GivenValues, spool: InRowOrder, may_replace: bool, executors: Executors
) -> list[str]:
    """Write and commit the given values, and return the names of the fields that have changed."""
    base = transaction.base
    assert base is not None
    require_possible_names(given.specs, base)
    reconcile_manifests(base.storage)
    is_relabelled = _is_relabelled(given, base, may_replace)  # if so, even equal values are stored again
    new = [spec for spec in given.specs if is_relabelled or not _is_stored(spec, given, spool, base, may_replace)]
    if not new or not given.first:
        return []
    if given.row_count_error:
        raise given.row_count_error
    _require_masks_on_pictures(new, spool, base)
    fields = [_plan(_without_erased_categories(spec, spool, base), given, base, may_replace) for spec in new]
    describer = Describer(base)
    describer.add_fields([field.spec for field in fields if not field.keeps])
    stream = IterableStream(_merged(fields, spool, base))
    geometry = replace(geometry_for_added_fields([field.spec for field in fields], stream, base), describer=describer)
    types = base.catalogue.given_types | {
        spec.name: spec.dtype.name for spec, field in zip(new, fields) if not field.keeps
    }
    types = {name: dtype for name, dtype in types.items() if np.dtype(dtype).kind in "biu"}
    return commit_fields(transaction, write_shards(transaction, geometry, stream, executors), types)


def require_fitting(given: GivenValues, base: Store, may_replace: bool) -> None:
    """Raise now any error that the names and types alone would cause, before the caller computes the other values."""
    require_possible_names(given.specs, base)
    _is_relabelled(given, base, may_replace)
    fields = [_changed(spec, given, base, may_replace) for spec in given.specs if spec.name in base.fields]
    kept = [field.spec.name for field in fields if field.keeps]
    Describer(base).add_fields([spec for spec in given.specs if spec.name not in kept])


def _is_relabelled(given: GivenValues, base: Store, may_replace: bool) -> bool:
    """Whether replaced fields get other coordinates. Raises if a field that keeps some values is given another grid."""
    stored = [spec for spec in given.specs if spec.name in base.fields]
    whole = [spec for spec in stored if may_replace and given.replaces_whole(spec.name, base)]
    Describer(base).add_rows([spec for spec in stored if all(spec is not each for each in whole)])
    if not whole:
        return False
    trial = Describer(base)
    trial.add_fields([*whole, *(spec for spec in given.specs if spec.name not in base.fields)])
    return trial.has_changes


def _parts(spec: FieldSpec, spool: InRowOrder, base: Store) -> Iterator[NumberedRows]:
    """All the given values, a few MB at a time."""
    for _, _, pile in spool.between(0, base.rows):
        for start, stop in slab_spans([spec], 0, len(pile.numbers)) if pile else ():
            assert pile is not None
            yield pile.picked(slice(start, stop))


def _require_masks_on_pictures(new: list[FieldSpec], spool: InRowOrder, base: Store) -> None:
    """Raise if new masks do not line up with the stored pictures, as may happen where a picture is stored turned.

    A mask that fits either way is assumed to match the picture as the store gives it, which a model's prediction does.
    """
    given = {spec.name: spec for spec in new}
    images = [stored_spec(base, field) for field in base.fields.values() if field.kind == "image"]
    pictures = {spec.name: spec for spec in images if spec.content in PICTURES and spec.name not in given}
    for name, masks in masks_by_picture([*pictures.values(), *new]).items():
        for numbers, slab in _parts(pictures[name], spool, base) if name in pictures else ():
            stored, own = base.take(base.fields[name], numbers), {mask: slab[mask] for mask in masks}
            try:
                require_aligned(name, pictures[name].content, True, stored, own, base.storage.url)
            except ReadAgain as finding:
                raise SourceError(f"{finding} Ingest them again with that, or turn the masks.") from None


def _is_stored(spec: FieldSpec, given: GivenValues, spool: InRowOrder, base: Store, may_replace: bool) -> bool:
    """Whether the store has these very values already. Without ``may_replace``, other values are an error."""
    if spec.name not in base.fields:
        return False
    if not may_replace:
        # An AnnData gives its gene names to every layer, even if the stored field has none.
        if base.features(spec.name) is None:
            spec = replace(spec, features=None)
        if difference_from_stored(base, spec, _parts(spec, spool, base)) is None:
            return True
        require_stored(base, spec, _parts(spec, spool, base))
        return False  # the given values only fill in missing ones
    old = stored_spec(base, base.fields[spec.name])
    same_form = (spec.shape, spec.dtype) == (old.shape, old.dtype) and spec.categories in ((), old.categories)
    if given.replaces_whole(spec.name, base) and (
        not same_form or (spec.source_nonzeros is not None and old.source_nonzeros is None)
    ):
        return False  # even equal values must be stored again, in the new type or layout
    return difference_from_stored(base, spec, _parts(spec, spool, base)) is None


def _without_erased_categories(spec: FieldSpec, spool: InRowOrder, base: Store) -> FieldSpec:
    """Drop the declared categories that only erased rows have. Such a category may be a person's name."""
    if not spec.categories or not len(base.erased):
        return spec
    of_erased: set[str] = set()
    of_others: set[str] = set()
    for numbers, slab in _parts(spec, spool, base):
        texts, is_erased = slab[spec.name].to_dense(), np.isin(numbers, base.erased)
        of_erased.update(texts[is_erased].tolist())
        of_others.update(texts[~is_erased].tolist())
    return replace(
        spec, categories=tuple(text for text in spec.categories if text in of_others or text not in of_erased)
    )


@dataclass(frozen=True)
class _NewField:
    """A field that is about to be written, and how its given values are converted."""

    spec: FieldSpec
    cast: Cast
    #: Whether the rows that are not given keep their stored values. Otherwise they become missing.
    keeps: bool = False

    @property
    def layout(self) -> Layout:
        return laid_out(self.spec, "dense" if self.spec.source_nonzeros is None else "sparse").layout

    def others(self, base: Store, start: int, stop: int) -> Rows:
        """The values of a range of rows for which none are given."""
        if self.keeps:
            field = base.fields[self.spec.name]
            stored = base.with_text(field, take_or_stream(base, field, np.arange(start, stop)))
            if stored.dtype.kind == "f" and self.spec.dtype.kind in "biu":
                # Any value that does not fit the new type is in a row that is erased, or is about to get a new value.
                with np.errstate(invalid="ignore"):
                    return stored.converted(lambda values: np.nan_to_num(values).astype(self.spec.dtype))
            return stored
        if self.spec.dtype.kind in "biu" and self.layout.addressable:
            # These rows must be erased ones. Otherwise the field would have become float, to hold NaN.
            if stop - start == 1 and is_large(self.spec.row_bytes):
                return Streamed.full(self.spec.shape, self.spec.dtype, 0)
            return self.layout.empty().padded(stop - start)
        return self.layout.missing(stop - start)


def _changed(spec: FieldSpec, given: GivenValues, base: Store, may_replace: bool) -> _NewField:
    old = stored_spec(base, base.fields[spec.name])
    is_whole = may_replace and given.replaces_whole(spec.name, base)
    new = _replaced(spec, old, given) if is_whole else _corrected(spec, old)
    if (new.spec.shape, _sort_of(new.spec)) != (old.shape, _sort_of(old)):
        _refuse_if_rules_need(old.name, base)
    return new


def _plan(spec: FieldSpec, given: GivenValues, base: Store, may_replace: bool) -> _NewField:
    own_type = spec.dtype
    new = _changed(spec, given, base, may_replace) if spec.name in base.fields else _NewField(spec, Cast())
    lacking, spec = given.lacking(base), replace(new.spec, edition=base.catalogue.next_edition(spec.name))
    if new.keeps and given.comes_in_parts and _regains_type(own_type, spec.name, given, base):
        return _NewField(replace(spec, dtype=own_type), Cast(), keeps=True)
    if new.keeps or not lacking:
        return replace(new, spec=spec)
    outcome = "are missing" if spec.source_nonzeros is None else "are all zeros, since it is sparse"
    if spec.source_nonzeros is None and spec.dtype.kind in "biu" and not spec.is_ragged:
        spec = replace(spec, dtype=np.dtype(np.float64))
        outcome = "are NaN, so it is stored as float64"
    if not given.comes_in_parts:
        notice(f"{spec.name} is not given for {plural(lacking, 'row')}. Those {outcome}.")
    return _NewField(spec, Cast(advice=" exactly, which it needs to hold NaN. Give every row, or give it as text."))


def _regains_type(dtype: DType, name: str, given: GivenValues, base: Store) -> bool:
    """Whether an added field can get its integer or boolean type back, now that these values fill its last gaps.

    Until now it has been stored as float64, to hold NaN.
    """
    field, original = base.fields[name], base.as_of(base.catalogue.history[0].id).fields
    if dtype.kind not in "biu" or field.dtype != np.float64 or field.layout != "dense" or name in original:
        return False
    stays = np.ones(base.rows, bool)
    stays[np.flatnonzero(given.has_value)] = stays[base.erased] = False
    try:
        _refuse_if_rules_need(name, base)
        for start, stop in spans(0, base.rows, base.slab_rows(field)):
            rows = take_or_stream(base, field, start + np.flatnonzero(stays[start:stop]))
            with np.errstate(invalid="ignore"):
                if any((run.astype(dtype) != run).any() for run in rows.runs()):
                    return False
    except SourceError:
        return False
    return True


def _sort_of(spec: FieldSpec) -> str:
    return "number" if spec.dtype.kind in "iuf" else spec.dtype.kind


def _refuse_if_rules_need(name: str, base: Store) -> None:
    """Raise if a manifest's rule uses the field. Each append applies the rules again, so its type must not change."""
    for manifest in CommittedManifest.all_latest(base):
        if rule := next((rule for rule in manifest.document.rules if name in fields_used_by(rule)), None):
            raise SourceError(
                f"{manifest.document.ref} uses the field {name} in a rule ({describe(rule)}), so the field must keep "
                "its shape and its kind of values. Give the new values another name, or first take that rule out with "
                "`zarrloader manifest edit`."
            )


def _corrected(given: FieldSpec, old: FieldSpec) -> _NewField:
    """Plan a field of which only some rows get new values. Those must fit the type of the values that stay."""
    kinds = {given.dtype.kind, old.dtype.kind}
    is_alike = given.shape == old.shape and given.content in (old.content, old.content and base_decoding(old.content))
    if not is_alike or (len(kinds) > 1 and not kinds <= NUMBER_KINDS):
        codes = " For categories, give their text and not their codes." if old.text_as is TextAs.CATEGORY else ""
        raise SourceError(
            f"{old.name} is stored as {described(old)}, and is given as "
            f"{described(given)}.{codes} To change its type, give every row."
        )
    if given.features and old.features and given.features != old.features:
        raise SourceError(f"{old.name} is given with other features, or in another order. Give the stored ones.")
    rounding = Cast(may_round=given.dtype.kind in "fc", advice=", its stored type. To change that, give every row.")
    return _NewField(old, rounding, keeps=True)


def _replaced(spec: FieldSpec, old: FieldSpec, given: GivenValues) -> _NewField:
    """Plan a field of which every row gets a new value, of any type. Features and categories stay if they still fit."""
    if old.categories and spec.dtype.kind in "iu" and not spec.shape:
        values = given.first[spec.name].to_dense()
        if values.min() >= -1 and values.max() < len(old.categories):
            raise SourceError(
                f"{old.name} has categories, and is given numbers that look like their codes. Give their text, as "
                "repo.read does, or store the numbers under another name."
            )
    has_coordinate = spec.grid and any(each.axes == spec.axes == (each.name,) for each in spec.grid.statics)
    if spec.shape == old.shape and not has_coordinate:
        spec = replace(spec, features=spec.features or old.features)
    if spec.dtype == old.dtype == TEXT and spec.text_as is TextAs.AUTO:
        same_classes = not set(old.categories).isdisjoint(given.first[spec.name].to_dense().tolist())
        # The codes must stay the same, because a model's outputs refer to them.
        if same_classes or old.text_as is TextAs.STRINGS:
            spec = replace(spec, text_as=old.text_as, categories=old.categories)
    return _NewField(spec, Cast())


def _merged(fields: Sequence[_NewField], spool: InRowOrder, base: Store) -> Iterator[Slab]:
    """The new fields' values for every row of the store, in order."""
    for start, stop, pile in spool.between(0, base.rows):
        for low, high in slab_spans([field.spec for field in fields], start, stop):
            given = pile and within(pile, low, high)
            if given and (is_erased := np.isin(given.numbers, base.erased)).any():
                given = given.picked(np.flatnonzero(~is_erased))
            yield {field.spec.name: _merge(field, given, base, low, high) for field in fields}


def _merge(field: _NewField, given: NumberedRows | None, base: Store, start: int, stop: int) -> Rows:
    if given is None or not len(given.numbers):
        return field.others(base, start, stop)
    name = field.spec.name

    def in_field_type(values: Array) -> Array:
        return field.cast.apply(values, field.spec.dtype, f"In {name}")

    new = given.slab[name].converted(in_field_type)
    if len(new) == stop - start:
        return new
    layout = field.layout
    order = np.arange(stop - start)
    order[given.numbers - start] = len(order) + np.arange(len(new))
    return concatenate([layout.adopt(field.others(base, start, stop)), layout.adopt(new)])[order]
