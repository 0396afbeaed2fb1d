"""The manifest document, its JSON Schema, and errors that point into a hand-edited file."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from zarrloader.errors import ManifestError, UsageError
from zarrloader.text import suggest

FORMAT = 1
MOST_SPLITS = 1000
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"
_RANGE = r"^[0-9]{1,18}(-[0-9]{1,18})?$"

Split = Annotated[str, StringConstraints(min_length=1, max_length=1000)]
Range = Annotated[str, StringConstraints(pattern=_RANGE)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Conditions = Annotated[list[str], Field(min_length=1)]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, by_alias=True)


_DRAW_KEYS = {"stratify", "group", "unit", "seed", "algorithm"}
_KEYS_OF = {
    "ratios": _DRAW_KEYS,
    "folds": _DRAW_KEYS | {"fold", "held_out"},
    "by": {"declared"},
    "holdout": set(),
    "to": {"where", "rows"},
}


class Rule(_Model):
    """One step. It has exactly one of the keys ratios, folds, by, holdout and to."""

    ratios: dict[Split, Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None = None
    """Draw splits of these shares, which add up to 1."""
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    """Draw this many equal folds. One is held out and the others are train."""
    fold: Annotated[int, Field(ge=0)] | None = None
    """The fold that is held out, counted from 0."""
    held_out: Split | None = None
    """The name of the held-out fold's split."""
    by: str | None = None
    """Make one split for each value of this field."""
    declared: bool | None = None
    """The sources declared these splits, so redrawing them needs --replace."""
    holdout: Conditions | None = None
    """Rows that meet all these conditions are test, and the others train."""
    where: Conditions | None = None
    """Only rows that meet all these conditions, such as label=cat,dog or age>=18."""
    rows: Annotated[list[Range], Field(min_length=1)] | None = None
    """Only these rows. A range includes both ends."""
    to: Split | None = None
    """Put the rows in this split; null excludes them."""
    stratify: str | None = None
    """Keep this field's class shares in every split."""
    group: str | None = None
    """Keep rows with the same value of this field together."""
    unit: Literal["row", "block"] | None = None
    """Draw single rows, or whole blocks for the cheapest reads."""
    within: Split | None = None
    """Apply the rule only to the rows that are in this split at this point."""
    seed: Seed | None = None
    """Selects the draw."""
    algorithm: Literal["ratios-1"] | None = None
    """Names the draw's method. Committing fills it in."""
    over: Range | None = None
    """The rows that the rule covers. Committing fills it in."""

    @property
    def kind(self) -> str:
        return next((key for key in _KEYS_OF if getattr(self, key) is not None), "to")

    @property
    def draws(self) -> bool:
        return self.kind in ("ratios", "folds")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = {key for key in self.model_fields_set if key == "to" or getattr(self, key) is not None}
        if len(given & set(_KEYS_OF)) != 1:
            raise ValueError(f"a rule needs exactly one of {', '.join(_KEYS_OF)}")
        if stray := sorted(given - _KEYS_OF[self.kind] - {self.kind, "within", "over"}):
            raise ValueError(f"{stray[0]} does not go with {self.kind}")
        if self.ratios is not None and abs((total := sum(self.ratios.values())) - 1) > 1.1e-3:
            raise ValueError(f"the ratios add up to {total:g}, not 1; write them like train=0.8,test=0.2")
        if self.folds is not None and (self.fold is None or self.fold >= self.folds):
            raise ValueError(f"fold must be a number from 0 to {self.folds - 1}")
        if self.group and self.unit == "block":
            raise ValueError("a draw keeps either groups or blocks whole, not both")
        return self


class Order(_Model):
    """The recipe for every epoch's permutation."""

    algorithm: Literal["spread-1"]
    seed: Seed
    block_rows: Annotated[int, Field(ge=1, le=2**24)]
    """Rows in a block. Best a multiple of the store's rows per chunk."""
    window_blocks: Annotated[int, Field(ge=1, le=2**31)]
    """Blocks that are mixed in memory together."""
    lanes: Annotated[int, Field(ge=1, le=2**16)]
    """A world size that divides this number reads each block about once."""


class Data(_Model):
    """The data that the manifest describes."""

    id: str
    rows: int


class Members(_Model):
    rows: int
    members: str
    """Row ranges, or the name of a file beside the manifest."""
    sha256: str


class EpochRecord(_Model):
    epoch: int
    seed: str
    blocks: str
    """The block permutation, or the name of a file beside the manifest."""
    sha256: str


class Document(_Model):
    """A zarrloader manifest. Edit rules, order and message; committing computes the rest."""

    model_config = ConfigDict(title="zarrloader manifest")

    schema_: str | None = Field(default=None, alias="$schema")
    format: Literal[1]
    name: Annotated[str, StringConstraints(pattern=NAME)]
    version: Annotated[int, Field(ge=1)] | None = None
    parent: int | None = None
    message: str = ""
    data: Data
    rules: Annotated[list[Rule], Field(min_length=1)]
    order: Order
    splits: dict[Split, Members] = {}
    """Computed: the rows of each split."""
    epochs: dict[Split, list[EpochRecord]] = {}
    """Computed: the first epochs of each split."""
    sha256: str | None = None
    """Computed: identifies the version that this file was exported from."""

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def recorded(self) -> int:
        return max(map(len, self.epochs.values()), default=0)

    def text(self) -> str:
        return json.dumps(self.plain(), indent=2) + "\n"


def seal(content: dict[str, Any]) -> str:
    """The digest of a document's content, whatever its layout."""
    content = {key: value for key, value in content.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Document.model_json_schema()}
    return json.dumps(schema, indent=2, sort_keys=True) + "\n"


def parse_json(data: bytes | str, origin: str) -> dict[str, Any]:
    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if key in seen:
                raise ManifestError(f"{origin}: the key {key!r} is given twice in one object. Remove one.")
            seen[key] = value
        return seen

    try:
        text = data.removeprefix("\ufeff") if isinstance(data, str) else data
        content = json.loads(text, object_pairs_hook=no_repeats)
    except json.JSONDecodeError as error:
        before = error.doc[: error.pos].rstrip()
        if before.endswith(",") and error.doc[error.pos : error.pos + 1] in "]}":
            error = json.JSONDecodeError("A stray comma", error.doc, len(before) - 1)
        raise ManifestError(
            f"{origin}, line {error.lineno}, column {error.colno}: {error.msg}. Correct the JSON."
        ) from None
    except (ValueError, RecursionError):
        raise ManifestError(f"{origin} is not JSON text. Save it as UTF-8.") from None
    if not isinstance(content, dict):
        raise ManifestError(f"{origin} is not a manifest. Start from `zarrloader manifest export`.")
    if isinstance(found := content.get("format"), int) and found > FORMAT:
        raise ManifestError(f"{origin} has manifest format {found}; this release reads {FORMAT}. Upgrade it.")
    return content


def _problems(error: ValidationError) -> Iterable[str]:
    for item in error.errors()[:10]:
        place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in item["loc"]).lstrip(".")
        cause = item["msg"].removeprefix("Value error, ")
        if item["type"] == "extra_forbidden":
            owner: dict[str, Any] = {
                "rules": Rule,
                "order": Order,
                "data": Data,
                "splits": Members,
                "epochs": EpochRecord,
            }
            keys = owner.get(str(item["loc"][0]), Document).model_fields
            cause = f"unknown key. {suggest(str(item['loc'][-1]), [k for k in keys if k != 'schema_'])}"
        elif item["type"] not in ("missing", "value_error"):
            cause += f", not {str(item['input'])[:60]!r}"
        yield f"{place}: {cause.rstrip('.')}." if place else f"{cause[0].upper()}{cause[1:]}."


def parse_document(content: dict[str, Any], origin: str) -> Document:
    try:
        return Document.model_validate(content)
    except ValidationError as error:
        raise ManifestError("\n".join(f"{origin}: {problem}" for problem in _problems(error))) from None


M = TypeVar("M", bound=_Model)


def from_options(model: type[M], options: dict[str, Any]) -> M:
    """Build part of a document from a caller's arguments."""
    try:
        return model.model_validate(options)
    except ValidationError as error:
        raise UsageError(" ".join(_problems(error))) from None


def parse_range(text: str) -> tuple[int, int]:
    """``"10-19"`` as (10, 20)."""
    first, _, last = text.partition("-")
    if not re.match(_RANGE, text) or int(last or first) < int(first):
        raise UsageError(f"{text!r} is not a row range. Write ranges like 10-19,40, with the lower end first.")
    return int(first), int(last or first) + 1


def format_range(start: int, stop: int) -> str:
    return f"{start}-{stop - 1}" if stop > start + 1 else str(start)
