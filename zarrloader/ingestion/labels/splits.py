"""Finds the splits that the names of label tables and lists declare, as train.txt and testing_list.txt do."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from zarrloader.errors import SourceError
from zarrloader.ingestion.patterns import SPLIT_NAMES
from zarrloader.text import VALIDATION_NAMES, is_held_out, is_training_name

#: The split of the samples that are in no list, if there is a list for training.
UNLISTED = "unlisted"
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT = re.compile(rf"({'|'.join(sorted(SPLIT_NAMES))}|trainval)(?:list|set|split|images|files|labels|data)?")
#: Tables that give splits as numbers, by the file names that CelebA and CUB have made usual.
_CODES = {
    "eval_partition": {"0": "train", "1": "val", "2": "test"},
    "train_test_split": {"1": "train", "0": "test"},
}


def split_in(name: str) -> str:
    """Return the one split in a file's or folder's name, such as ``testing_list`` or
    ``trainImages``, or an empty text.
    """
    found = {match[1] for word in _WORD.findall(name) if (match := _SPLIT.fullmatch(word.lower()))}
    if len(found) == 2 and found & VALIDATION_NAMES and "train" in found:
        return "trainval"
    return found.pop() if len(found) == 1 else ""


def role_of(split: str) -> str:
    """Reduce a split's name to train, val or test, so that spellings such as ``val`` and ``validation`` are equal."""
    return split and ("train" if is_training_name(split) else "val" if split in VALIDATION_NAMES else "test")


def split_codes(table_name: str) -> Mapping[str, str]:
    return next((codes for words, codes in _CODES.items() if words in table_name.lower()), {})


def require_nested(inner: set[str], outer: Iterable[set[str]], outer_split: str, overlap: str) -> None:
    """Stop if two lists share names, unless a training list contains all of the other, as ``trainval`` does ``val``."""
    if not (any(inner < names for names in outer) and is_training_name(outer_split)):
        raise SourceError(
            f"{overlap}, and a sample can be in only one split. Remove it from one of them, or give --labels only "
            "the lists of one division. Samples in no list are train."
        )


def with_lists(given: Sequence[str], listed: Sequence[str], lists: Collection[str]) -> list[str]:
    """Return each sample's split, from the one ``given`` by its path or a column, and the one that it is ``listed`` in.

    A list can hold a sample out, but never moves one that is held out already.
    """
    rest = UNLISTED if any(map(is_training_name, lists)) else "train"

    def choose(own: str, by_list: str) -> str:
        return own if own and (is_held_out(own) or not by_list or not is_held_out(by_list)) else by_list or rest

    chosen = {pair: choose(*pair) for pair in set(zip(given, listed))}
    return [chosen[pair] for pair in zip(given, listed)]
