"""The order stage for one split: in store order, shuffled, balanced or weighted.

It also writes a loader's state, and checks that a loaded state describes the same samples in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from zarrloader.arrays import Array
from zarrloader.errors import StateError, UsageError
from zarrloader.loader.order import AS_IT_WAS, LOAD_ANOTHER, STATE_FORMAT, OrderStage, State
from zarrloader.loader.position import EpochPosition
from zarrloader.loader.weights import weight_table
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.versions import parse_ref
from zarrloader.order import balance, weights
from zarrloader.order.epochs import Epoch
from zarrloader.order.randomness import derive
from zarrloader.samples.base import LengthMeasure, Samples
from zarrloader.text import is_held_out, listing, notice, plural, printable

#: Every state has these keys.
_KEYS = frozenset({"format", "data", "manifest", "split", "order", "shuffle", "balance", "seed", "epoch", "position"})
#: Names are cut to this length, so that a state stays under a kilobyte.
_LONGEST_NAME = 40
_LONGEST_SELECTION = 200
_INT64_END = 2**63


class OrderOptions(NamedTuple):
    """The loader's checked options for its order. If ``shuffle`` is None, the split's name decides."""

    shuffle: bool | None
    balance: str | None
    weights: str | Array | None
    #: The fields that a version must have for a run to go on with it.
    needed: tuple[str, ...]


class SplitOrder(OrderStage):
    """The order of one split's samples, with the algorithms that its manifest names."""

    def __init__(self, samples: Samples, options: OrderOptions, seed: int | None, shuffle: bool | None = None) -> None:
        """``shuffle`` comes from a loaded state. It counts only if ``options.shuffle`` is None."""
        self.shuffle = next(each for each in (options.shuffle, shuffle, not samples.for_evaluation) if each is not None)
        samples = samples.for_order(self.shuffle)
        self.split, self.options = samples, options
        self.samples, self.size, self.title = [samples], samples.rows, repr(samples.name)
        self.seed = samples.order.seed if seed is None else seed
        self.repeats = not self.shuffle
        self.is_sliced = not self.shuffle and samples.slices_store_order
        self.description = "shuffled" if self.shuffle else "in store order"
        if self._table is not None:  # building the table refuses wrong arguments now, and not in the first pass
            self.description = f"balanced by {options.balance}" if options.balance else "drawn by weight"

    @property
    def lanes(self) -> int:  # type: ignore[override]
        """Lanes keep ranks from reading the same block. Blocks of one row are never shared, so they need no lanes."""
        return self.split.lanes if self.shuffle and self.split.order.block_rows > 1 else 1

    @cached_property
    def _table(self) -> balance.ClassTable | weights.WeightTable | None:
        """The table that the epochs of ``balance`` or ``weights`` are drawn from. None if neither option is set."""
        if self.options.balance is not None:
            return self.split.class_table(self.options.balance, missing_is_a_class=self.split.as_in_format_2)
        return None if self.options.weights is None else weight_table(self.split, self.options.weights)

    def epoch(self, number: int) -> Epoch:
        return self.split.with_ids(self._numbers_in(number), derive(self.seed, self.split.name, number))

    def _numbers_in(self, number: int) -> Epoch:
        """An epoch of sample numbers. Except for patches, those are the ids already."""
        split, table = self.split, self._table
        split.manifest.require_unseen_by_resumed_run(split.name)
        if isinstance(table, balance.ClassTable):
            return split.planner.balanced(table, number, self.seed)
        if table is not None:
            return split.planner.weighted(table, number, self.seed)
        return split.shuffled(number, self.seed) if self.shuffle else split.planner.in_store_order()

    def rows(self, ids: Array) -> Array:
        return self.split.row_numbers(ids)

    def lengths(self, ids: Array, measure: LengthMeasure) -> Array:
        return self.split.lengths(measure)[self.rows(ids)]

    def state(self, place: EpochPosition) -> State:
        split = self.split
        optional = {"selection": _text_of(split), "weights": self._weights, "defaults": split.as_in_format_2 and 2}
        return {
            "format": STATE_FORMAT,
            "data": split.data_id,
            "manifest": split.ref,
            "manifest_id": split.manifest.id,
            "order": split.identity,
            **self._settings(self.shuffle),
            "seed": self.seed,
            "epoch": place.epoch,
            "position": place.start,
            **{key: value for key, value in optional.items() if value},
        }

    def _settings(self, shuffle: bool) -> State:
        field = self.options.balance
        balanced = None if field is None else f"{balance.ALGORITHM}:{field[:_LONGEST_NAME]}"
        return {"split": self.split.name[:_LONGEST_NAME], "shuffle": shuffle, "balance": balanced}

    @property
    def _weights(self) -> str | None:
        return f"{weights.ALGORITHM}:{self._table.digest}" if isinstance(self._table, weights.WeightTable) else None

    def resumed(self, state: Any) -> tuple[SplitOrder, EpochPosition]:
        self._require_own_data(state)
        # A run that began with a state of format 1 or 2 has "defaults" in every later state.
        as_in_format_2 = state["format"] != STATE_FORMAT or "defaults" in state
        shuffle = self.options.shuffle
        if shuffle is None:
            shuffle = bool(state["shuffle"]) if as_in_format_2 else not self.split.for_evaluation
        for key, own in self._settings(shuffle).items():
            if state[key] != own:
                raise StateError(
                    f"The state was saved with {key}={state[key]!r}, and this loader has {key}={own!r}. {AS_IT_WAS}"
                )
        samples = self._samples_saved_on(state, as_in_format_2)
        require_fields(samples, self.options.needed)
        require_in_range([state["seed"], state["epoch"], state["position"]], samples.rows)
        is_the_same = (samples, state["seed"], shuffle) == (self.split, self.seed, self.shuffle)
        order = self if is_the_same else SplitOrder(samples, self.options, state["seed"], shuffle)
        order._require_same_weights(state.get("weights"))  # noqa: SLF001
        if samples.version != self.split.version:
            notice(f"Resuming on {samples.manifest.title}, where the state was saved, not on {self.split.ref}.")
            if not is_held_out(samples.name):
                self.split.manifest.resumed[samples.manifest.name] = (samples.version, samples.name)
        return order, EpochPosition(state["epoch"], state["position"])

    def _require_own_data(self, state: Any) -> None:
        if isinstance(state, dict) and (format := state.get("format", 1)) not in range(1, STATE_FORMAT + 1):
            raise StateError(
                f"The state has format {format}; this release reads 1 to {STATE_FORMAT}. Upgrade zarrloader."
            )
        if isinstance(state, dict) and "sources" in state:
            raise StateError("This is the state of a mix. Load it into the result of zarrloader.mix.")
        if not isinstance(state, dict) or not state.keys() >= _KEYS:
            raise StateError("This is not a loader's state. Pass what loader.state_dict() returned.")
        if not isinstance(state["data"], str) or state["data"] not in self.split.known_data:
            raise StateError(
                f"The state was saved on other data (id {state['data']}) than {self.split.store.storage.url} "
                f"holds (id {self.split.store.id}). Open the repository that it was saved from."
            )

    def _require_same_weights(self, saved: object) -> None:
        if (saved is None) != (self._weights is None):
            raise StateError(f"The state was saved {'without' if saved is None else 'with'} weights. {AS_IT_WAS}")
        if saved != self._weights:
            raise StateError(
                "The state was saved with other weights, so its epoch had other rows. Give the same ones, or begin an "
                "epoch with the new ones: loader.set_epoch(state['epoch'] + 1)."
            )

    def _samples_saved_on(self, state: State, as_in_format_2: bool) -> Samples:
        """The samples that a state was saved on.

        Raises a ``StateError`` that names the difference if there are none such.

        They are looked for in the state's own manifest version, unless the user has pinned a version, and then in the
        loader's.
        """
        ref, ours = str(state["manifest"]), self.split.split
        # The state may come from another copy, where the number meant another version. Format 1 has no id.
        anywhere = f"{ref.partition('@')[0]}@{state['manifest_id']}" if "manifest_id" in state else ref
        saved = ours.other_version(anywhere)
        if saved is None and len(ours.manifest.opened.erased):  # erasing changes ids
            numbered = ours.other_version(ref)
            saved = numbered if numbered and numbered.data_id == state["data"] else None
        for split in [ours] if saved is None or saved.version == ours.version else [saved, ours]:
            if (samples := self.split.in_version(split, as_in_format_2).for_order(state["shuffle"])).identity == state[
                "order"
            ]:
                return samples
        # Other options that choose the same samples are accepted above. So the text of the selection serves only to
        # explain a refusal.
        then, now = (text or "the whole split" for text in (state.get("selection"), _text_of(samples)))
        if then != now:
            raise StateError(f"The state was saved with {then}, and this loader has {now}. {AS_IT_WAS}")
        _refuse_if_rows_were_erased(state, samples)
        elsewhere = "" if anywhere == ref else f"; in another copy, with manifest={anywhere!r}"
        raise StateError(
            f"The state was saved on {ref}, where {ours.name!r} had other rows or another order than in "
            f"{ours.manifest.title} here. Make the loader with manifest={ref!r}{elsewhere}, or with its exported file."
        )


def _text_of(samples: Samples) -> str:
    """The options that chose the samples, as short ASCII text for a state."""
    return printable(samples).encode("ascii", "replace").decode()[:_LONGEST_SELECTION]


def _refuse_if_rows_were_erased(state: State, ours: Samples) -> None:
    manifest, document = ours.manifest, None
    with suppress(UsageError):
        document = manifest.versions.find(*parse_ref(str(state["manifest"]))) if len(manifest.opened.erased) else None
    if document is None or document.id == state.get("manifest_id"):
        return
    if count := CommittedManifest(manifest.opened, document).erased_from(ours.name).count:
        raise StateError(
            f"The state was saved on {document.ref}, and {plural(count, 'row')} of its {ours.name!r} got erased "
            "since, so its epoch cannot go on. Begin the next one without the state: "
            "loader.set_epoch(state['epoch'] + 1)."
        )


def require_fields(samples: Samples, needed: Sequence[str]) -> None:
    """Refuse a state that leads to a version of the store which lacks fields that the loader needs."""
    if lacking := [
        name for name in map(samples.field_of, needed) if name not in {*samples.store.fields, *samples.own_fields}
    ]:
        raise StateError(
            f"The state was saved on {samples.ref}, before {listing(lacking)} was added. To go on from its position "
            "with the newest fields and values, make the loader with manifest=repo.manifest(NAME)."
        )


def require_in_range(numbers: list[Any], size: int) -> None:
    """Refuse a state's numbers unless they are whole and not negative. The last is a position, and at most ``size``."""
    if not all(type(number) is int and 0 <= number < _INT64_END for number in numbers) or numbers[-1] > size:
        raise StateError(
            f"The state's seed, epoch or position is out of range: {numbers}. It is damaged. {LOAD_ANOTHER}"
        )
