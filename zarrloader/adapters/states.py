"""Converts a loader's state to and from a form whose keys do not depend on the loader's options.

``torch.distributed.checkpoint`` flattens a state, and loads only the keys that the new object's own state has. It fails
on a key that the file lacks, and silently skips a key that only the file has. So the optional keys are also named in a
value that is always there, and a loader that lacks one of them refuses the state.
"""

from __future__ import annotations

import json
from typing import Any

from zarrloader.errors import StateError

_NESTED_IN_MIX = ("sources", "categories", "plan")
#: The optional keys that change the order. A selection changes it too, but the key "order" covers that already.
_OPTIONS = ("weights", "group_by_length")
#: A state of format 2 has at least one of these keys, and one of format 1 has none.
_FORMAT_2_KEYS = frozenset({*_OPTIONS, "selection"})
_SEPARATOR = " +"


def with_fixed_keys(state: dict[str, Any]) -> dict[str, Any]:
    options = [key for key in _OPTIONS if key in state]
    if "mix" in state:
        return state | {key: json.dumps(state.get(key)) for key in _NESTED_IN_MIX} | {"options": options}
    # The names go at the end of "manifest", because one more key in every state would make earlier checkpoints
    # unreadable. A loader goes by "manifest_id", so the extra text does not mislead it.
    state = state | {"manifest": _SEPARATOR.join([state["manifest"], *options])}
    if state.pop("defaults", None):  # the older formats say the same without a key
        state["format"] = 1 if _FORMAT_2_KEYS.isdisjoint(state) else 2
    return state


def from_fixed_keys(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    if "mix" in state:
        options = state.get("options", [])
        if isinstance(state.get("sources"), str):  # the mix reads the other parts as text
            try:
                state = state | {"sources": json.loads(state["sources"])}
            except ValueError:
                raise StateError("The state is damaged: its sources are not JSON.") from None
    elif isinstance(state.get("manifest"), str):
        manifest, *options = state["manifest"].split(_SEPARATOR)
        state = state | {"manifest": manifest}
        if state.get("format") == 2 and not options and _FORMAT_2_KEYS.isdisjoint(state):
            options = ["weights, group_by_length or a selection"]
    else:
        return state
    if lacking := [key for key in options if key not in state]:
        raise StateError(
            f"The state was saved with {' and '.join(lacking)}, which this loader lacks. "
            "Make the loader as it was then."
        )
    return state
