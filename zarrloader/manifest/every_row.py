"""The split name ``all``.

A store whose sources declare no splits starts with one split of this name. Files such as ``train.npz`` and
``test.npz`` once gave such a store, so where file names declare splits, programs that were written for it still work.
"""

from __future__ import annotations

from zarrloader.store.store import Store

ALL = "all"


def has_splits_from_file_names(store: Store) -> bool:
    """Reads the list of sources, which may be long, so ask only when the answer matters."""
    recipes = store.sources()["recipes"]
    patterns = recipes[0]["fields"].values() if recipes else ()
    # A doubled brace is a literal one.
    return any("{split}" in pattern.replace("{{", "") for pattern in patterns)
