"""A loader's state under keys that do not depend on what it holds.

``torch.distributed.checkpoint`` flattens a state, and loads just the keys that the new object's state has. It fails
on a key that the file lacks, and passes over those that only the file has.
"""

from __future__ import annotations

import json
from typing import Any

from zarrloader.errors import StateError

_NESTED_IN_MIX = ("sources", "categories", "plan")


def with_fixed_keys(state: dict[str, Any]) -> dict[str, Any]:
    if "mix" in state:
        return state | {key: json.dumps(state.get(key)) for key in _NESTED_IN_MIX}
    if state["format"] == 3 and "defaults" in state:
        # Format 2 says the same without a key. One more key in every state would make older files unreadable.
        return {key: value for key, value in state.items() if key != "defaults"} | {"format": 2}
    return state


def from_fixed_keys(state: Any) -> Any:
    if not isinstance(state, dict) or "mix" not in state:
        return state
    try:
        nested = {key: json.loads(state[key]) for key in _NESTED_IN_MIX if isinstance(state.get(key), str)}
    except ValueError:
        raise StateError("The state is damaged: a part of it is not JSON.") from None
    return {key: value for key, value in (state | nested).items() if value is not None}
