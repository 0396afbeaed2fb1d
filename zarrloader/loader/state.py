"""A position as the JSON data of a checkpoint, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from zarrloader.errors import StateError
from zarrloader.loader.erased import refuse_state_with_erased_rows
from zarrloader.loader.lengths import grouping_identity
from zarrloader.loader.position import Defaults, Place
from zarrloader.loader.split_traversal import SplitTraversal
from zarrloader.loader.subset import Selection, whole_of
from zarrloader.loader.weights import weight_table
from zarrloader.manifest.split_view import SplitView
from zarrloader.sampling.balance import ALGORITHM as BALANCE_ALGORITHM
from zarrloader.sampling.weights import ALGORITHM as WEIGHTS_ALGORITHM
from zarrloader.sampling.weights import WeightTable
from zarrloader.text import is_held_out, listing, notice, printable

FORMAT = 3
#: Every state has these keys.
_KEYS = frozenset({"format", "data", "manifest", "split", "order", "shuffle", "balance", "seed", "epoch", "position"})
#: A state has these where its loader has such options.
_GROUPING, _SELECTION, _WEIGHTS = "group_by_length", "selection", "weights"
#: A run that began with a state of format 1 or 2 has 2 here, in every later state.
_DEFAULTS = "defaults"
#: States of format 1 may lack it.
_MANIFEST_ID = "manifest_id"
#: Names are cut to this length, so that a state stays under a kilobyte.
_LONGEST_NAME = 40
_LONGEST_SELECTION = 200
_INT64_END = 2**63


def save_state(traversal: SplitTraversal, consumed: int | None = None) -> dict[str, Any]:
    return state_at(traversal, traversal.checkpoint(consumed))


def state_at(traversal: SplitTraversal, place: Place) -> dict[str, Any]:
    split = traversal.split
    optional = {
        _GROUPING: traversal.groups_by_length and grouping_identity(split, traversal.shaping),
        _SELECTION: _selection_text(traversal.selection),
        _WEIGHTS: _weights_identity(traversal.weight_table()),
        _DEFAULTS: traversal.position.defaults is not Defaults.CURRENT and 2,
    }
    return {
        "format": FORMAT,
        "data": split.data_id,
        "manifest": split.ref,
        _MANIFEST_ID: split.manifest.id,
        "order": split.identity,
        **_settings(traversal, traversal.position.defaults),
        "seed": traversal.seed,
        "epoch": place.epoch,
        "position": place.start,
        **{key: value for key, value in optional.items() if value},
    }


def _settings(traversal: SplitTraversal, defaults: Defaults) -> dict[str, Any]:
    balance = traversal.balance
    return {
        "split": traversal.split.name[:_LONGEST_NAME],
        "shuffle": traversal.shuffle_under(defaults),
        "balance": None if balance is None else f"{BALANCE_ALGORITHM}:{balance[:_LONGEST_NAME]}",
    }


def _selection_text(selection: Selection) -> str:
    return printable(selection).encode("ascii", "replace").decode()[:_LONGEST_SELECTION]


def defaults_of(state: dict[str, Any]) -> Defaults:
    if state["format"] == FORMAT and _DEFAULTS not in state:
        return Defaults.CURRENT
    return Defaults.FORMAT_2_SHUFFLED if state["shuffle"] else Defaults.FORMAT_2_IN_STORE_ORDER


def _weights_identity(table: WeightTable | None) -> str | None:
    return None if table is None else f"{WEIGHTS_ALGORITHM}:{table.digest}"


def load_state(traversal: SplitTraversal, state: dict[str, Any], needed: Sequence[str]) -> None:
    """``needed`` are the fields that batches must have."""
    split = checked_split(traversal, state, needed)
    place = Place(state["epoch"], state["position"])
    traversal.position.restore(split.version, state["seed"], place, defaults_of(state))


def checked_split(traversal: SplitTraversal, state: dict[str, Any], needed: Sequence[str]) -> SplitView:
    """The version on which a state goes on, if the loader can take it at all."""
    _require_a_state(state)
    _require_same_data(state, traversal.split)
    _require_same_settings(state, _settings(traversal, defaults_of(state)))
    split = _split_saved_on(state, traversal)
    require_fields(split, (*needed, *(traversal.shaping.measured if traversal.measures else ())))
    _require_same_grouping(state, traversal, split)
    _require_same_weights(state, traversal, split)
    require_in_range([state["seed"], state["epoch"], state["position"]], split.rows)
    return split


def require_fields(split: SplitView, needed: Sequence[str]) -> None:
    if lacking := [name for name in needed if name not in split.store.fields]:
        raise StateError(
            f"The state was saved on {split.ref}, before {listing(lacking)} was added. To go on from its position "
            "with the newest fields and values, make the loader with manifest=repo.manifest(NAME)."
        )


def _require_a_state(state: object) -> None:
    if isinstance(state, dict) and state.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise StateError(
            f"The state has format {state['format']}; this release reads 1 to {FORMAT}. Upgrade zarrloader."
        )
    if isinstance(state, dict) and "sources" in state:
        raise StateError("This is the state of a mix. Load it into the result of zarrloader.mix.")
    if not isinstance(state, dict) or not state.keys() >= _KEYS:
        raise StateError("This is not a loader's state. Pass what loader.state_dict() returned.")


def _require_same_data(state: dict[str, Any], split: SplitView) -> None:
    store = split.store
    if not isinstance(state["data"], str) or state["data"] not in split.known_data:
        raise StateError(
            f"The state was saved on other data (id {state['data']}) than {store.storage.url} "
            f"holds (id {store.id}). Open the repository that it was saved from."
        )


def _require_same_settings(state: dict[str, Any], ours: dict[str, Any]) -> None:
    for key in ours:
        if state[key] != ours[key]:
            raise StateError(
                f"The state was saved with {key}={state[key]!r}, and this loader has {key}={ours[key]!r}. "
                "Make the loader as it was then."
            )


def _require_same_selection(state: dict[str, Any], selection: Selection) -> None:
    saved, own = state.get(_SELECTION, ""), _selection_text(selection)
    if saved != own:
        raise StateError(
            f"The state was saved with {saved or 'the whole split'}, and this loader has {own or 'the whole split'}. "
            "Make the loader as it was then."
        )


def _require_same_weights(state: dict[str, Any], traversal: SplitTraversal, split: SplitView) -> None:
    weights = traversal.weights
    if (state.get(_WEIGHTS) is None) != (weights is None):
        raise StateError(
            f"The state was saved {'with' if weights is None else 'without'} weights. Make the loader as it was then."
        )
    table = traversal.weight_table() if weights is None or split is traversal.split else weight_table(split, weights)
    if state.get(_WEIGHTS) != _weights_identity(table):
        raise StateError(
            "The state was saved with other weights, so its epoch had other rows. Give the same ones, or begin an "
            "epoch with the new ones: loader.set_epoch(state['epoch'] + 1)."
        )


def _require_same_grouping(state: dict[str, Any], traversal: SplitTraversal, split: SplitView) -> None:
    ours = grouping_identity(split, traversal.shaping) if traversal.groups_by_length else None
    if (state.get(_GROUPING) is None) != (ours is None):
        raise StateError(f"The state was saved with group_by_length={ours is None}. Make the loader as it was then.")
    if state.get(_GROUPING) != ours:
        raise StateError(
            "The state was saved with group_by_length on other lengths: another max_length, other fields, or fields "
            "that have been replaced since. Make the loader as it was then."
        )


def _split_saved_on(state: dict[str, Any], traversal: SplitTraversal) -> SplitView:
    """The samples in the state's own version where the loader may change to it, else in the loader's."""
    ref, ours, defaults = str(state["manifest"]), whole_of(traversal.split), defaults_of(state)
    # The state may come from another copy, where the number meant another version.
    anywhere = f"{ref.partition('@')[0]}@{state[_MANIFEST_ID]}" if _MANIFEST_ID in state else ref
    saved = ours.stand_in(anywhere)
    if saved is None and len(ours.manifest.opened.erased):  # erasing changes ids
        numbered = ours.stand_in(ref)
        saved = numbered if numbered and numbered.data_id == state["data"] else None
    for whole in [ours] if saved is None or saved.version == ours.version else [saved, ours]:
        samples = traversal.samples_of(whole, defaults)
        if samples.identity == state["order"]:
            if whole is not ours:
                notice(f"Resuming on {whole.manifest.title}, where the state was saved, not on {ours.ref}.")
                if not is_held_out(whole.name):
                    ours.manifest.resumed[ours.manifest.name] = (whole.version, whole.name)
            return samples
    # Another way to say the same samples is as good, so the texts of selections only explain a refusal.
    _require_same_selection(state, traversal.selection_under(defaults))
    refuse_state_with_erased_rows(state, ours)
    elsewhere = "" if anywhere == ref else f"; in another copy, with manifest={anywhere!r}"
    raise StateError(
        f"The state was saved on {ref}, where {ours.name!r} had other rows or another order than in "
        f"{ours.manifest.title} here. Make the loader with manifest={ref!r}{elsewhere}, or with its exported file."
    )


def require_in_range(numbers: list[Any], rows: int) -> None:
    """The last of the numbers is a position."""
    whole = all(type(number) is int and 0 <= number < _INT64_END for number in numbers)
    if not whole or numbers[-1] > rows:
        raise StateError(f"The state's seed, epoch or position is out of range: {numbers}. It is damaged.")
