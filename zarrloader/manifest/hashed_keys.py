"""The algorithm ``key-1``, behind ``split(key=...)``: a seeded hash of a row's key decides its split.

Nothing else in the store matters, so a key gets the same split in every store that has it.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from zarrloader.arrays import Array
from zarrloader.manifest.model import Rule
from zarrloader.order.randomness import derive
from zarrloader.text import is_training_name


def outcomes_of_keys(rule: Rule, keys: Array, names: Sequence[str], weights: Sequence[int]) -> Array:
    """For each key, an index into ``names``, which lists the rule's splits in sorted order, or its folds."""
    places = list(range(len(names)))
    if rule.ratios:
        # Training gets the end of the hash's range. Adding a split then takes keys from train, and leaves the first
        # split as it was.
        places.sort(key=lambda place: is_training_name(names[place]))
    ends = list(accumulate(weights[place] for place in places))
    bounds = np.array([(end << 64) // ends[-1] for end in ends[:-1]], np.uint64)
    salt = int(_salt(rule)[:16], 16)
    texts = (_as_text(key).encode(errors="surrogatepass") for key in keys)
    hashes = np.fromiter((xxh3_64_intdigest(text, salt) for text in texts), np.uint64, len(keys))
    return np.array(places)[np.searchsorted(bounds, hashes, side="right")]


def _salt(rule: Rule) -> str:
    """The seed of the hash.

    The keys of one split all lie in one part of the hash's range, so dividing them needs another.
    """
    nested = sorted(rule.made_splits) if rule.divided_splits else []
    return derive("key-1", rule.seed or 0, "folds" if rule.folds else "ratios", *nested)


def _as_text(key: Any) -> str:
    """The text that is hashed for a key. It is the same whether a store holds the key as 17, as 17.0 or as "17"."""
    if isinstance(key, tuple):
        return json.dumps([_as_text(part) for part in key])
    if key is None or key != key:
        return ""
    if isinstance(key, np.datetime64):
        return str(np.datetime_as_string(key, "ns" if key != key.astype("M8[s]") else "s"))
    if isinstance(key, np.bool_) or (isinstance(key, np.floating) and key.is_integer()):
        return str(int(key))
    return str(key)
