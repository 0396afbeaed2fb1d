"""The manifest document and its JSON Schema."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from zarrloader.errors import UsageError
from zarrloader.sampling.keys import derive

#: The newest format. A manifest is written in the oldest one that can hold it.
FORMAT = 2
MOST_SPLITS = 1000
_MANY_APPENDS = 10
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"
#: It begins with a letter, so that nothing takes it for a version or another number.
ID = r"^[a-f][0-9a-f]{11}$"
#: Lets three shares of 0.333 add up to 1.
_RATIO_TOLERANCE = 1.1e-3
_RANGE = r"^[0-9]{1,18}(-[0-9]{1,18})?$"

Split = Annotated[str, StringConstraints(min_length=1, max_length=1000)]
Range = Annotated[str, StringConstraints(pattern=_RANGE)]
#: The name of a file of bits beside the manifests.
MEMBERS_FILE = r"^[0-9a-f]{32}\.members$"
RangeOrFile = Annotated[str, StringConstraints(pattern=f"{_RANGE}|{MEMBERS_FILE}")]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Conditions = Annotated[list[str], Field(min_length=1)]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, by_alias=True)


_DRAW_KEYS = {"stratify", "group", "unit", "seed", "algorithm"}
_KEYS_OF = {
    "ratios": _DRAW_KEYS | {"ordered"},
    "folds": _DRAW_KEYS | {"fold", "held_out"},
    "by": {"declared"},
    "holdout": set(),
    "to": {"where", "rows"},
}


class Rule(Model):
    """One step. It has exactly one of the keys ratios, folds, by, holdout and to."""

    ratios: dict[Split, Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None = None
    """Draw splits of these shares, which add up to 1."""
    ordered: list[Split] | None = None
    """The splits of ratios, first to last. Each gets a stretch of consecutive rows, and nothing is drawn."""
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
    rows: Annotated[list[RangeOrFile], Field(min_length=1)] | None = None
    """Only these rows: ranges that include both ends, or files of bits beside the manifest default."""
    to: Split | None = None
    """Put the rows in this split; null excludes them."""
    stratify: str | None = None
    """Keep this field's class shares in every split."""
    group: str | None = None
    """Keep rows with the same value of this field together. With ordered, divide each value's rows by themselves."""
    unit: Literal["row", "block"] | None = None
    """Draw single rows, or whole blocks for the cheapest reads."""
    within: Split | None = None
    """Apply the rule only to the rows that are in this split at this point."""
    seed: Seed | None = None
    """Selects the draw."""
    algorithm: Literal["ratios-1", "ratios-2", "ordered-1", "ordered-2"] | None = None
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
        return self.kind in ("ratios", "folds") and self.ordered is None

    @property
    def made_splits(self) -> list[str]:
        """Of a rule with ratios, folds or holdout."""
        return list(self.ordered or self.ratios or ("train", self.held_out or "test"))

    @property
    def first_row(self) -> int:
        """0, unless it repeats an earlier rule for appended rows."""
        return parse_range(self.over or "0")[0]

    @property
    def essence(self) -> dict[str, Any]:
        """What it has in common with its repetitions for appended rows."""
        return self.model_dump(exclude={"over", "algorithm", "as_of"})

    @property
    def unpinned(self) -> Rule:
        """The same rule on the newest values."""
        if self.as_of is None:
            return self
        return Rule.model_validate({key: value for key, value in self.plain().items() if key != "as_of"})

    @property
    def excludes(self) -> bool:
        return self.kind == "to" and self.to is None

    @property
    def places_all(self) -> bool:
        """Whether every row that the rule covers gets a split from it, whatever it had before."""
        return not (self.within or self.where or self.rows or self.excludes)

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
        if self.ordered is not None:
            self._check_ordered(self.ordered, given)
        if self.algorithm and self.algorithm.startswith("ratios") != self.draws:
            raise ValueError(f"the algorithm {self.algorithm} is for another kind of rule; remove it")
        return self

    def _check_ordered(self, names: list[str], given: set[str]) -> None:
        if stray := sorted(given & {"stratify", "unit", "seed"}):
            raise ValueError(f"{stray[0]} does not go with ordered")
        # The order is a list of its own, because tools reorder the keys of a JSON object.
        if sorted(names) != sorted(self.ratios or ()):
            raise ValueError("ordered must list each split of ratios once")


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


def least_format(order: Order, rules: list[Rule]) -> int:
    """A release that lacks an algorithm then refuses the manifest as too new, and not as mistyped."""
    return 2 if order.algorithm == "spread-2" or any(map(_needs_format_2, rules)) else 1


def _needs_format_2(rule: Rule) -> bool:
    names_files = any(re.match(MEMBERS_FILE, item) for item in rule.rows or ())
    return rule.algorithm == "ratios-2" or rule.ordered is not None or rule.as_of is not None or names_files


def has_many_appends(rules: list[Rule]) -> bool:
    """Whether format 1 has become a poor fit: its draws drift, and its versions add up to a square."""
    return len({rule.first_row for rule in rules} - {0}) >= _MANY_APPENDS


class Data(Model):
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
    format: Literal[1, 2]
    """Computed: 2 with spread-2, ratios-2, ordered, extends, as_of or a file of rows, and else 1."""
    name: Annotated[str, StringConstraints(pattern=NAME)]
    version: Annotated[int, Field(ge=1)] | None = None
    parent: int | None = None
    extends: int | None = None
    """Only in a repository's own files: rules and members are what this version adds to that one."""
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
    def id(self) -> str:
        """Equal wherever the data, the splits and the order are, however they came about."""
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
    def standing_rules(self) -> list[Rule]:
        """The rules since every row was last placed afresh."""
        first = 0
        for number, rule in enumerate(self.rules):
            if rule.places_all and rule.first_row == 0:
                first = number
        # Appends also repeat the rules before that, to no effect.
        outdated = [rule.essence for rule in self.rules[:first] if rule.first_row == 0]
        current = [rule.essence for rule in self.rules[first:] if rule.first_row == 0]
        return [rule for rule in self.rules[first:] if rule.essence in current or rule.essence not in outdated]

    @property
    def recorded_epochs(self) -> int:
        return max(map(len, self.epochs.values()), default=0)

    @property
    def is_untouched(self) -> bool:
        """Whether it is just as it was computed."""
        return self.sha256 == seal(self.plain())

    def text(self) -> str:
        return json.dumps(self.plain(), indent=2) + "\n"


def seal(content: dict[str, Any]) -> str:
    """The digest of a document's content, whatever its layout."""
    content = {key: value for key, value in content.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def sealed(content: dict[str, Any]) -> Document:
    return Document.model_validate(content | {"sha256": seal(content)})


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Document.model_json_schema()}
    return json.dumps(schema, indent=2, sort_keys=True) + "\n"


def parse_range(text: str) -> tuple[int, int]:
    """``"10-19"`` as (10, 20)."""
    first, _, last = text.partition("-")
    if not re.match(_RANGE, text) or int(last or first) < int(first):
        raise UsageError(f"{text!r} is not a row range. Write ranges like 10-19,40, with the lower end first.")
    return int(first), int(last or first) + 1


def format_range(start: int, stop: int) -> str:
    return f"{start}-{stop - 1}" if stop > start + 1 else str(start)
