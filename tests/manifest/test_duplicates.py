"""Equal samples in two splits."""

import numpy as np
import pytest

import zarrloader as zl

RNG = np.random.default_rng(0)
ROWS = np.arange(300)
#: The rows from 200 on are held out, and every fourth of them is a copy.
COPIES = ROWS[200::4]
ORIGINAL = np.where(np.isin(ROWS, COPIES), ROWS - 200, ROWS)
LABEL = ROWS // 100
NUMBERS = {"a": RNG.random(300)[ORIGINAL], "b": RNG.integers(0, 9, 300)[ORIGINAL]}
TEXTS = [f"The text of the document with the number {number}, at some length." for number in ORIGINAL]

DATA = {
    "numbered": {"n": ROWS, **NUMBERS},
    "named": {"tag": [f"row_{row}" for row in ROWS], **NUMBERS},
    "ids that repeat": {"userId": ROWS // 2, "batch_id": ROWS // 3, **NUMBERS},
    "timed": {"when": np.datetime64("2020-01-01") + ROWS, **NUMBERS},
    "text under two labels": {"id": ROWS, "text": TEXTS, "label": LABEL},
    "text and a one-hot label": {"text": TEXTS, "label": np.eye(3)[LABEL]},
    "numbers and a one-hot label": {"label": np.eye(8)[ORIGINAL % 2], **NUMBERS},
    "arrays under two labels": {"x": RNG.random((300, 5))[ORIGINAL], "label": LABEL},
    "tokens": {"tokens": [np.arange(row, row + 1 + row % 7) for row in ORIGINAL], "label": LABEL},
    "ratings": {"user_id": ORIGINAL // 10, "item_id": ORIGINAL % 10, "stars": ORIGINAL % 3},
}


def divided(data, folder):
    repo = zl.write(data, folder / "repo", dtype={"text": "text"} if "text" in data else None)
    repo.split(holdout="source_row>=200")
    return repo


@pytest.mark.parametrize("name", DATA)
def test_copies_are_found_whatever_their_ids_are(tmp_path, name):
    manifest = divided(DATA[name], tmp_path).add_fields({"prediction": RNG.random((300, 50))}).manifest()
    assert manifest.duplicates().tolist() == COPIES.tolist()
    (problem,) = manifest.check()
    assert "25 rows of test are identical" in problem and "row 200 duplicates row 0" in problem
    cleaned = manifest.exclude(rows=manifest.duplicates())
    assert cleaned.check() == [] and cleaned.exclude(rows=cleaned.duplicates()).version == cleaned.version


def test_distinct_texts_are_not_taken_for_ids(tmp_path):
    chains = ["".join(RNG.choice(list("ACGT"), 20)) for _ in ROWS]
    assert divided({"text": chains, "score": ROWS % 50 / 10}, tmp_path).manifest().duplicates().tolist() == []


def test_rows_that_only_ids_tell_apart_are_not_compared_unless_fields_are_named(tmp_path):
    manifest = divided({"id": ROWS, "label": ROWS % 2, "site": ROWS // 210}, tmp_path).manifest()
    assert manifest.check() == [] and "only ids tell the rows apart" in manifest.check().not_checked[-1]
    with pytest.raises(zl.ZarrloaderError, match="Name the fields to compare"):
        manifest.duplicates()
    assert manifest.duplicates(["label", "site"]).tolist() == list(range(200, 210))


def test_one_copy_is_reported_in_the_singular(tmp_path):
    values = RNG.random((201, 8))
    values[200] = values[0]
    assert "1 row of test is identical in x to a row of train" in divided({"x": values}, tmp_path).manifest().check()[0]
