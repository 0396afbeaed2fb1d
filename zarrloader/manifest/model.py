"""The manifest's JSON document as pydantic models, and the JSON Schema that is made from them.

The docstrings of the models and of their keys are the descriptions in that schema, which is kept in manifests/.
"""

from __future__ import annotations

import ast
import hashlib
import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from zarrloader.errors import UsageError
from zarrloader.order.randomness import derive

FORMAT = 3
#: The one split of a new repository. Where no split has this name, it stands for the rows of all splits.
ALL = "all"
MOST_SPLITS = 1000
_MANY_APPENDS = 10
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"
#: A version's id. It begins with a letter, so that it cannot be mistaken for a version number.
ID = r"^[a-f][0-9a-f]{11}$"
#: Lets three shares of 0.333 add up to 1.
_RATIO_TOLERANCE = 1.1e-3
TIME_GAP = r"^([0-9]{1,18})(D|h|min|s|ms|us|ns)$"
_RANGE = r"^[0-9]{1,18}(-[0-9]{1,18})?$"

Split = Annotated[str, StringConstraints(min_length=1, max_length=1000)]
Range = Annotated[str, StringConstraints(pattern=_RANGE)]
#: The name of a file of bits beside the manifests.
MEMBERS_FILE = r"^[0-9a-f]{32}\.members$"
RangeOrFile = Annotated[str, StringConstraints(pattern=f"{_RANGE}|{MEMBERS_FILE}")]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Conditions = Annotated[list[str], Field(min_length=1)]
Fields = str | Annotated[list[str], Field(min_length=1, max_length=20)]


def field_names(fields: str | Sequence[str] | Literal[False] | None) -> list[str]:
    if isinstance(fields, str):
        return [fields]
    return list(fields or ())


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)

    def plain(self) -> dict[str, Any]:
        """The keys that were given, as JSON data."""
        return self.model_dump(exclude_unset=True, by_alias=True)


_DRAW_KEYS = {"stratify", "quantiles", "group", "key", "unit", "seed", "algorithm"}
_DRAW_KEYS |= {"ordered", "gap", "time", "pool", "inherited"}
#: For each kind of rule, the further keys that it may have.
_KEYS_OF = {
    "ratios": _DRAW_KEYS,
    "folds": _DRAW_KEYS | {"fold", "held_out"},
    "by": {"declared", "pool"},
    "holdout": {"periods", "pool"},
    "to": {"where", "rows", "periods"},
}
#: For a key, the other keys that a rule may not have beside it.
_CONFLICTS = {"ordered": {"stratify", "key", "unit"}, "key": {"stratify", "group", "unit"}}


class Rule(Model):
    """One step. It has exactly one of the keys ratios, folds, by, holdout and to."""

    ratios: dict[Split, Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None = None
    """Draw splits of these shares, which add up to 1."""
    ordered: list[Split] | Literal[False] | None = None
    """The rule's splits, first to last. Each gets a stretch of consecutive rows, and nothing is drawn."""
    gap: Annotated[int, Field(ge=0, lt=2**62)] | Annotated[str, StringConstraints(pattern=TIME_GAP)] | None = None
    """With ordered: the rows, or the time such as 7D, that is left out before each later split."""
    time: str | None = None
    """The field that measures a gap of time. Committing fills it in."""
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    """Draw this many equal folds. One is held out and the others are train."""
    fold: Annotated[int, Field(ge=0)] | None = None
    """The fold that is held out, counted from 0."""
    held_out: Split | None = None
    """The name of the held-out fold's split."""
    by: str | None = None
    """Make one split for each value of this field."""
    declared: bool | None = None
    """The sources declared these splits."""
    holdout: Conditions | None = None
    """Rows that meet all these conditions are test, and the others train."""
    where: Conditions | None = None
    """Only rows that meet all these conditions, such as label=cat,dog or age>=18."""
    rows: Annotated[list[RangeOrFile], Field(min_length=1)] | None = None
    """Only these rows: ranges that include both ends, or files of bits beside the manifest default."""
    to: Split | None = None
    """Put the rows in this split; null excludes them."""
    periods: bool | None = None
    """A year, month or day in a condition is that whole period, and not its first instant. Committing fills it in."""
    stratify: Fields | None = None
    """Keep the shares of this field's classes, or of these fields' combinations, in every split."""
    quantiles: list[str] | None = None
    """The fields of stratify whose classes are their quantiles. Committing fills it in."""
    group: Fields | Literal[False] | None = None
    """Keep rows that are equal in these fields together. With ordered, divide each such series by itself."""
    key: Fields | None = None
    """Place each row by a hash of these fields' values."""
    unit: Literal["row", "block"] | None = None
    """Draw single rows, or whole blocks for the cheapest reads."""
    within: Split | None = None
    """Apply the rule only to the rows that are in this split at this point."""
    pool: Annotated[list[Split], Field(min_length=1)] | None = None
    """Apply the rule to the rows that are in these splits at this point, in place of within."""
    inherited: list[Literal["group", "key", "ordered", "gap"]] | None = None
    """The keys that split took over from an earlier rule, so that it knows the same call again."""
    seed: Seed | None = None
    """Selects the draw."""
    algorithm: Literal["ratios-1", "ratios-2", "key-1", "ordered-1", "ordered-2"] | None = None
    """Committing fills it in. For appended rows, ratios-2 restores the ratios and ordered-2 extends the last split."""
    over: Range | None = None
    """The rows that the rule covers. Committing fills it in."""
    as_of: str | None = None
    """The id of the data whose values the rule goes by. Committing fills it in when a field of the rule is replaced."""

    @property
    def kind(self) -> str:
        return next((key for key in _KEYS_OF if getattr(self, key) is not None), "to")

    @property
    def draws(self) -> bool:
        """Whether it places rows at random."""
        return self.kind in ("ratios", "folds") and not self.ordered

    @property
    def made_splits(self) -> list[str]:
        """The names of the splits that a rule with ratios, folds or holdout makes."""
        return list(self.ordered or self.ratios or ("train", self.held_out or "test"))

    @property
    def divided_splits(self) -> list[str]:
        """The splits whose rows the rule places. The list is empty if the rule is not limited to any splits."""
        return self.pool or field_names(self.within)

    @property
    def group_fields(self) -> list[str]:
        return field_names(self.key or self.group)

    @property
    def conditions(self) -> list[str]:
        return self.where or self.holdout or []

    @property
    def first_row(self) -> int:
        """The first row that the rule covers. That is 0, unless the rule repeats an earlier one for appended rows."""
        return parse_range(self.over or "0")[0]

    @property
    def core_keys(self) -> dict[str, Any]:
        """The keys that a rule has in common with its repetitions for appended rows."""
        return self.model_dump(exclude={"over", "algorithm", "as_of"})

    @property
    def on_newest_values(self) -> Rule:
        """The same rule without ``as_of``, so that it goes by the newest values of its fields."""
        if self.as_of is None:
            return self
        return self.changed(as_of=None)

    def changed(self, **keys: Any) -> Rule:
        """The same rule with other values of these keys. None removes a key."""
        removed = {key for key, value in keys.items() if value is None}
        return Rule.model_validate({key: value for key, value in (self.plain() | keys).items() if key not in removed})

    @property
    def excludes(self) -> bool:
        return self.kind == "to" and self.to is None

    @property
    def places_all(self) -> bool:
        """Whether every row that the rule covers gets a split from it, whatever it had before."""
        return not (self.divided_splits or self.where or self.rows or self.excludes)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = {key for key in self.model_fields_set if key == "to" or getattr(self, key) is not None}
        if len(given & set(_KEYS_OF)) != 1:
            raise ValueError(f"a rule needs exactly one of {', '.join(_KEYS_OF)}")
        allowed = {self.kind, "within", "over", "as_of", *_KEYS_OF[self.kind]}
        if stray := sorted(given - allowed):
            raise ValueError(f"{stray[0]} does not go with {self.kind}")
        if self.ratios is not None and abs((total := sum(self.ratios.values())) - 1) > _RATIO_TOLERANCE:
            raise ValueError(f"the ratios add up to {total:g}, not 1; write them like train=0.8,test=0.2")
        if self.folds is not None and (self.fold is None or self.fold >= self.folds):
            raise ValueError(f"fold must be a number from 0 to {self.folds - 1}")
        if self.group and self.unit == "block":
            raise ValueError("a draw keeps either groups or blocks whole, not both")
        active = {key for key in given if getattr(self, key) is not False}
        for key, others in _CONFLICTS.items():
            if key in active and (stray := sorted(active & others)):
                raise ValueError(f"{stray[0]} does not go with {key}")
        if self.gap and not self.ordered:
            raise ValueError("gap needs ordered")
        # The order is a list of its own, because tools reorder the keys of a JSON object.
        names = sorted(self.ratios or ("train", self.held_out or "test"))
        if isinstance(self.ordered, list) and sorted(self.ordered) != names:
            raise ValueError("ordered must list each split of the rule once")
        if self.algorithm and self.algorithm[:-1] != self.first_algorithm[:-1]:
            raise ValueError(f"the algorithm {self.algorithm} is for another kind of rule; remove it")
        return self

    @property
    def first_algorithm(self) -> str:
        """The algorithm that a rule with ratios or folds gets when it is applied for the first time."""
        return "ordered-1" if self.ordered else "key-1" if self.key else "ratios-1"


class Order(Model):
    """The recipe for every epoch's permutation."""

    algorithm: Literal["spread-1", "spread-2"]
    """New repositories get spread-2. A manifest keeps its algorithm until this key is edited."""
    seed: Seed
    block_rows: Annotated[int, Field(ge=1, le=2**24)]
    """Rows in a block. Best a multiple of the store's rows per chunk."""
    window_blocks: Annotated[int, Field(ge=1, le=2**31)]
    """Blocks that are mixed in memory together."""
    lanes: Annotated[int, Field(ge=1, le=2**16)]
    """A world size that divides this number reads each block about once."""


def has_many_appends(rules: list[Rule]) -> bool:
    """Whether there have been so many appends that draws need ``ratios-2``, and versions are stored as increments."""
    return len({rule.first_row for rule in rules} - {0}) >= _MANY_APPENDS


class DescribedData(Model):
    """The data that the manifest describes."""

    id: str
    rows: int


class Members(Model):
    rows: int
    members: str
    """A list of row ranges and of files beside the manifest. FILE@ROW is a file that begins at that row."""
    sha256: str


class EpochRecord(Model):
    epoch: int
    seed: str
    blocks: str | None = None
    """The permutation of blocks (of segments, in a very large split), or the name of a file beside the manifest."""
    sha256: str


class Document(Model):
    """A zarrloader manifest. Edit rules, order and message; committing computes the rest."""

    model_config = ConfigDict(title="zarrloader manifest")

    schema_: str | None = Field(default=None, alias="$schema")
    format: Literal[1, 2, 3]
    name: Annotated[str, StringConstraints(pattern=NAME)]
    version: Annotated[int, Field(ge=1)] | None = None
    parent: int | None = None
    extends: int | None = None
    """Only in a repository's own files: rules and members are what this version adds to that one."""
    message: str = ""
    committed_from: str | None = None
    """Computed: the digest of the file that was committed as this version."""
    data: DescribedData
    rules: Annotated[list[Rule], Field(min_length=1)]
    order: Order
    splits: dict[Split, Members] = {}
    """Computed: the rows of each split."""
    epochs: dict[Split, list[EpochRecord]] = {}
    """Computed: the first epochs of each split."""
    erased_epochs: Annotated[int, Field(ge=0, le=1000)] | None = None
    """Computed: how many epochs were recorded for a split that has since lost rows to erase."""
    sha256: str | None = None
    """Computed: identifies the version that this file was exported from."""

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def id(self) -> str:
        """A digest that is equal for versions with the same data, splits and order, whatever rules made them."""
        splits = sorted([name, entry.sha256] for name, entry in self.splits.items())
        order = self.order
        settings = [order.algorithm, order.seed, order.block_rows, order.window_blocks, order.lanes]
        digest = derive("manifest-1", self.data.id, json.dumps(splits, separators=(",", ":")), *settings)
        return "abcdef"[int(digest[-2:], 16) % 6] + digest[:11]

    @property
    def title(self) -> str:
        return f"{self.ref} (id {self.id})"

    @property
    def split_rows(self) -> dict[str, int]:
        return {name: entry.rows for name, entry in self.splits.items()}

    @property
    def excluded_rows(self) -> int:
        return self.data.rows - sum(self.split_rows.values())

    @property
    def current_rules(self) -> list[Rule]:
        """The rules from the last one that placed every row anew. The rules before that no longer have an effect."""
        first = 0
        for number, rule in enumerate(self.rules):
            if rule.places_all and rule.first_row == 0:
                first = number
        # Appends also repeat the rules before that, to no effect.
        outdated = [rule.core_keys for rule in self.rules[:first] if rule.first_row == 0]
        current = [rule.core_keys for rule in self.rules[first:] if rule.first_row == 0]
        return [rule for rule in self.rules[first:] if rule.core_keys in current or rule.core_keys not in outdated]

    @property
    def group_fields(self) -> list[str]:
        """The fields that the latest grouped or keyed rule goes by."""
        return next((rule.group_fields for rule in reversed(self.current_rules) if rule.group_fields), [])

    @property
    def recorded_epochs(self) -> int:
        return max([self.erased_epochs or 0, *map(len, self.epochs.values())])

    @property
    def is_untouched(self) -> bool:
        """Whether the document still matches its digest, so that nobody has edited it."""
        return self.sha256 == content_digest(self.plain())

    def text(self) -> str:
        return json.dumps(self.plain(), indent=2) + "\n"


def content_digest(content: dict[str, Any]) -> str:
    """The digest of a document's content, which does not depend on the spacing or the order of its keys."""
    content = {key: value for key, value in content.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def document_with_digest(content: dict[str, Any]) -> Document:
    return Document.model_validate(content | {"sha256": content_digest(content)})


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Document.model_json_schema()}
    # Pydantic's use_attribute_docstrings would do this, but it parses the source at every import.
    models = {"Document": schema, **schema["$defs"]}
    for model in ast.parse(Path(__file__).read_text(encoding="utf-8")).body:
        if isinstance(model, ast.ClassDef):
            for statements in pairwise(model.body):
                match statements:
                    case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                        models[model.name]["properties"][key]["description"] = text
    # The published schema has the shorter name, which a class of the package `sources` has too.
    return json.dumps(schema, indent=2, sort_keys=True).replace(DescribedData.__name__, "Data") + "\n"


def parse_range(text: str) -> tuple[int, int]:
    """``"10-19"`` as (10, 20)."""
    first, _, last = text.partition("-")
    if not re.match(_RANGE, text) or int(last or first) < int(first):
        raise UsageError(f"{text!r} is not a row range. Write ranges like 10-19,40, with the lower end first.")
    return int(first), int(last or first) + 1


def format_range(start: int, stop: int) -> str:
    return f"{start}-{stop - 1}" if stop > start + 1 else str(start)
