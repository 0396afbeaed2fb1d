"""The adapter behind ``Loader.to_xgboost``.

XGBoost reads its data several times, and needs the same batches each time.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import xgboost
from xxhash import xxh3_64

from zarrloader.adapters.conversion import Keys, as_tuples, is_sparse, names_in
from zarrloader.adapters.protocol import BatchSource
from zarrloader.arrays import Array, as_bytes
from zarrloader.batches.spec import Batch
from zarrloader.errors import UsageError
from zarrloader.loader.position import EpochPosition
from zarrloader.loader.ranks import Ranks
from zarrloader.store.schema import VALID

#: XGBoost refuses them in the name of a feature.
_FORBIDDEN_IN_NAMES = re.compile(r"[\[\]<]")


class XGBoostBatches(xgboost.DataIter):
    """One epoch of a loader, again on each reading. The loader's own position does not move."""

    def __init__(
        self,
        source: BatchSource,
        x: Keys | None,
        y: Keys | None,
        feature_names: Mapping[str, Sequence[str]],
        cache_prefix: str | None,
    ) -> None:
        """``source`` must be a stream that nobody else uses. ``feature_names`` has the column names of each field."""
        self._source, self._epoch = source, source.position.upcoming.epoch
        self._inputs = names_in(source.spec.fields[0].name if x is None else x)
        self._targets = names_in(y)
        self._feature_names = feature_names
        self._batches: Generator[Any, None, None] | None = None
        self._first_digest: bytes | None = None
        super().__init__(cache_prefix=cache_prefix)
        if not self._inputs:
            raise UsageError("x names no field. Name one, or leave it out for the first.")
        for name in (name for name in self._targets if name in self._inputs):
            raise UsageError(f"{name} is both a feature and the label, which a model would copy. Name x without it.")
        named = [field for field in source.spec.fields if field.name in (*self._inputs, *self._targets)]
        self._categorical = {field.name for field in named if field.kind == "category"}
        for field in () if source.spec.is_transformed else named:
            if field.layout == "ragged" or field.kind in ("text", "time") or field.dtype.kind == "c":
                raise _unfit(field.name)
        spec = as_tuples(source.spec, [*self._inputs, *self._targets], None)
        assert spec.finish is not None
        self._pick = spec.finish
        self._spec = replace(spec, finish=self._convert, finish_is_quick=False)

    def reset(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._batches is None:
            self._batches = self._read()
        if (given := next(self._batches, None)) is None:
            return False
        input_data(**given)
        return True

    def _read(self) -> Generator[dict[str, Any], None, None]:
        """Yield one reading of the epoch. Raise at its end if the values differed from those of the first reading."""
        source, digest = self._source, xxh3_64()
        if xgboost.collective.is_distributed():
            source.rank_choice.follow(
                Ranks(xgboost.collective.get_rank(), xgboost.collective.get_world_size(), "XGBoost")
            )
        source.position.jump(EpochPosition(self._epoch, 0))
        try:
            for given in source.iterate(self._spec):
                data = given["data"]
                digest.update(as_bytes(data.data if is_sparse(data) else data).data)
                digest.update(as_bytes(given.get("label", np.zeros(0))).data)
                if data.shape[0]:
                    yield given
        finally:
            source.close()  # or it would read the next epoch while XGBoost trains
        self._first_digest = self._first_digest or digest.digest()
        if digest.digest() != self._first_digest:
            raise UsageError(
                "The loader's transform gave other values when XGBoost read the batches again. Draw random numbers "
                "in augment, from the generator that it is given."
            )

    def _convert(self, batch: Batch) -> dict[str, Any]:
        (picked,) = self._pick(batch)
        real = np.flatnonzero(batch[VALID]) if VALID in batch else slice(None)
        names = [*self._inputs, *self._targets]
        columns = {name: self._as_matrix(name, values[real]) for name, values in zip(names, picked)}
        inputs = [columns[name] for name in self._inputs]
        given = {"data": _side_by_side(inputs)} | self._descriptions(batch, columns)
        if self._targets:
            labels = [columns[name].toarray() if is_sparse(columns[name]) else columns[name] for name in self._targets]
            for name in (name for name, values in zip(self._targets, labels) if np.isnan(values).any()):
                raise UsageError(
                    f"Some rows have no {name}, and XGBoost takes no missing label. "
                    f"Leave them out with the loader's where={name + '!='!r}, or leave y out to predict."
                )
            given["label"] = np.hstack(labels)
        return given

    def _as_matrix(self, name: str, values: Any) -> Any:
        """One field as a 2-D float32 matrix, which is what XGBoost works in. A missing category becomes NaN."""
        values = values if is_sparse(values) else np.asarray(values)
        if values.dtype.kind not in "biuf":
            raise _unfit(name)
        if is_sparse(values):
            return values.tocsr().astype(np.float32)
        matrix = values.reshape(len(values), int(np.prod(values.shape[1:]))).astype(np.float32, copy=False)
        return np.where(matrix < 0, np.float32("nan"), matrix) if self._has_codes(name, values) else matrix

    def _has_codes(self, name: str, values: Any) -> bool:
        """Whether a key still holds category codes. A transform may have turned them into something else."""
        return name in self._categorical and not is_sparse(values) and np.ndim(values) == 1

    def _descriptions(self, batch: Batch, columns: Mapping[str, Any]) -> dict[str, list[str]]:
        """The ``feature_names`` and ``feature_types`` of the input columns, as far as there are any to give."""
        names: list[str] = []
        types: list[str] = []
        has_names = len(self._inputs) > 1
        for field in self._inputs:
            width, own = columns[field].shape[1], self._feature_names.get(field, ())
            own = [field] if len(np.shape(batch[field])) == 1 else own if len(own) == width else ()
            has_names |= bool(own)
            names += own or [f"{field}_{number}" for number in range(width)]
            types += ["c" if self._has_codes(field, batch[field]) else "q"] * width
        # A model that has names refuses data without them, so none are made up for a plain matrix.
        described = {"feature_names": _distinct(names)} if has_names else {}
        return described | ({"feature_types": types} if "c" in types else {})


def _unfit(name: str) -> UsageError:
    return UsageError(
        f"XGBoost takes the same number of real numbers or categories from each row, and {name} has something else. "
        "Convert it in the loader's transform, or name other fields."
    )


def _side_by_side(matrices: Sequence[Any]) -> Any:
    if len(matrices) == 1:
        return matrices[0]
    if not any(map(is_sparse, matrices)):
        return np.hstack(matrices)
    return scipy.sparse.hstack([each if is_sparse(each) else _with_zeros(each) for each in matrices], "csr")


def _with_zeros(dense: Array) -> Any:
    """A dense matrix as CSR with its zeros stored, because XGBoost takes an absent entry for a missing value."""
    rows, width = dense.shape
    return scipy.sparse.csr_array(
        (dense.ravel(), np.tile(np.arange(width), rows), np.arange(rows + 1) * width), dense.shape
    )


def _distinct(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for number, name in enumerate(names):
        name = _FORBIDDEN_IN_NAMES.sub("_", name)
        while name in taken:
            name = f"{name}_{number}"
        taken[name] = None
    return list(taken)
