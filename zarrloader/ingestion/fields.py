"""One description of each field that all the sources fit, or an error that names two that do not."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from zarrloader.arrays import TEXT, DType
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.parts import Part, common_dtype
from zarrloader.ingestion.select import Selection
from zarrloader.ingestion.variables import Candidate
from zarrloader.store.codecs import NONE, Codec
from zarrloader.store.schema import RESERVED, Field, LayoutName, dimensions, sample_bytes
from zarrloader.text import format_shape, listing, natural_key

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]')
_MOST_SAMPLE_BYTES = 1 << 30


@dataclass
class FieldPlan:
    name: str
    #: The variable that it comes from, or "folders" or "table".
    origin: str
    shape: tuple[int, ...]
    dtype: DType
    #: For text, "category" or "text" once that is known.
    kind: str | None = None
    layout: LayoutName = "dense"
    #: What to say, around a NUL, about a value that ``dtype`` cannot hold; and whether floats may round.
    misfit: str = "\0."
    may_round: bool = False
    categories: tuple[str, ...] = field(default=(), repr=False)
    features: tuple[str, ...] | None = field(default=None, repr=False)
    #: Whether row tasks write its shards themselves. Other fields are gathered from their pieces later.
    direct: bool = False
    codec: Codec = NONE
    #: Estimates: the stored share of the raw size, and a sparse row's values.
    share: float = field(default=1.0, repr=False)
    nonzeros: float = field(default=0.0, repr=False)

    @property
    def index_dtype(self) -> DType:
        return np.dtype(np.uint16 if self.shape[0] <= 1 << 16 else np.int32)

    @property
    def row_bytes(self) -> float:
        if self.layout == "sparse":
            return 8 + self.nonzeros * (self.dtype.itemsize + 4)
        return sample_bytes(self.shape, self.dtype)


class Namer:
    """Gives each field a name that is safe as a folder on any file system, and says when it differs."""

    def __init__(self, notices: list[str]) -> None:
        self._taken, self._notices = set(RESERVED), notices

    def __call__(self, wanted: str, shape: tuple[int, ...] = ()) -> str:
        stem = _UNSAFE.sub("_", wanted).lstrip("_. ").rstrip(". ").encode()[:200].decode(errors="ignore") or "field"
        name, number = stem, 0
        while self._taken & (claims := {n.casefold() for n in (name, *dimensions(Field(name, shape, TEXT))[1:])}):
            number += 1
            name = f"{stem}_{number}"
        self._taken |= claims
        if name != wanted:
            self._notices.append(f"{wanted!r} is taken or reserved as a field name, so it becomes {name}.")
        return name


def describe_field(selection: Selection, key: str, namer: Namer) -> FieldPlan:
    kinds = [kind for kind in selection.filled if key in kind.candidates]
    lead = kinds[0]
    first = lead.candidates[key]
    shape, dtype, witness = first.sample(lead.axes[key])[0], first.variable.data.dtype, lead
    for kind in kinds:
        candidate, urls = kind.candidates[key], (lead.group.source.url, kind.group.source.url)
        other = candidate.sample(kind.axes[key])[0]
        if other != shape:
            if kind.rows == lead.rows > 1 and len(selection.names) == 1 and len(shape) != len(other):
                raise SourceError(
                    f"Samples of {key} differ in shape: {shape} in {urls[0]} and {other} in {urls[1]}. If these are "
                    "inputs and labels of the same rows, save them in one file, as with np.savez(path, x=x, y=y): "
                    "files are joined end to end, never side by side."
                )
            raise SourceError(
                f"Samples of {key} differ in shape: {shape} in {urls[0]}, from {first.describe()}, and {other} in "
                f"{urls[1]}, from {candidate.describe()}. If the samples run along another axis, give --sample-axis; "
                "otherwise pad or crop them, or choose other variables with --field."
            )
        both = common_dtype(dtype, candidate.variable.data.dtype)
        if both is None:
            names = ["text" if d == TEXT else d.name for d in (dtype, candidate.variable.data.dtype)]
            if selection.options.dtypes.get(key) not in ("category", "text"):
                raise SourceError(
                    f"{key} is {names[0]} in {urls[0]} and {names[1]} in {urls[1]}. "
                    f"Make them agree, or keep both as text with --dtype {key}=category."
                )
            both = TEXT
        witness, dtype = kind if both != dtype else witness, both
    if len(kinds) < len(selection.filled) and dtype.kind in "biu":
        dtype = np.dtype(np.float64)  # room for NaN where a file lacks the column
    if 0 in shape or (dtype == TEXT and shape) or sample_bytes(shape, dtype) > _MOST_SAMPLE_BYTES:
        raise SourceError(
            f"{lead.group.source.url}: a sample of {first.describe()} would be {format_shape(shape)}, and it must be "
            "one text, or 1 byte to 1 GB of numbers. Choose another --sample-axis or --field."
        )
    plan = FieldPlan(namer(key, shape), selection.options.fields.get(key, first.variable.name), shape, dtype)
    plan.misfit = f"\0 exactly, which it must share with {witness.group.source.url}. Choose a type with --dtype."
    if dtype == TEXT and any(kind.candidates[key].variable.identifier for kind in kinds):
        plan.kind = "text"
    return plan


def apply_dtype(plan: FieldPlan, wanted: str) -> None:
    if wanted in ("category", "text"):
        if plan.shape:
            raise UsageError(f"--dtype {plan.name}={wanted} needs one value a sample, not {format_shape(plan.shape)}.")
        plan.dtype, plan.kind = TEXT, wanted
    elif plan.dtype.kind not in "biufc":
        raise UsageError(f"--dtype {plan.name}={wanted}: only numbers can be cast, and this field holds none.")
    else:
        plan.dtype, plan.may_round = np.dtype(wanted), True
        plan.misfit = "\0: it would overflow or lose a fraction. Choose a wider --dtype."


def merge_categories(declared: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """The files' own order if they agree on one, else natural order."""
    lists = set(declared)
    return tuple(dict.fromkeys(lists.pop())) if len(lists) == 1 else tuple(sorted(set().union(*lists), key=natural_key))


class Aligner:
    """Reorders each source's columns to the field's feature names."""

    def __init__(self, plan: FieldPlan, origin: str) -> None:
        self._plan, self._origin = plan, origin
        self._orders: dict[int, tuple[tuple[str, ...], list[int] | None]] = {}
        self.unnamed: str | None = None

    def __call__(self, part: Part, candidate: Candidate, url: str) -> Part:
        plan, names = self._plan, candidate.variable.features
        if len(plan.shape) != 1:
            return part
        if names is None or candidate.variable.axis not in (None, part.axis) or part.axis is None:
            self.unnamed = self.unnamed or url
            return part
        columns = np.arange(len(names))[part.pick[0]] if part.pick else None
        if columns is not None:
            names = tuple(names[column] for column in columns.tolist())
        if plan.features is None:
            plan.features, self._origin = names, url
        if id(names) not in self._orders:
            self._orders[id(names)] = names, self._order(names, url)
        order = self._orders[id(names)][1]
        if order is None:
            return part
        return part._replace(pick=(order if columns is None else columns[order].tolist(),))

    def _order(self, names: tuple[str, ...], url: str) -> list[int] | None:
        wanted = self._plan.features or ()
        if names == wanted:
            return None
        places = {name: column for column, name in enumerate(names)}
        odd = sorted(places.keys() ^ set(wanted))
        if odd or len(places) < len(names):
            cause = f"only one of them has {listing(odd, 4)}" if odd else "their order differs, and some names repeat"
            raise SourceError(
                f"The features of {self._plan.name} in {self._origin} and {url} cannot be matched by name: {cause}. "
                "Give both files the same unique feature names, or ingest them apart."
            )
        return [places[name] for name in wanted]
