"""A field of every kind, with the values that are hardest to keep."""

import io

import numpy as np
import pandas as pd
import scipy.sparse
from PIL import Image

ROWS = 60
TEXTS = ["", None, 'a "b", c\nd', "naïve 東京", " 007 ", "NA", "it's"]


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def of_every_kind():
    rng, numbers = np.random.default_rng(0), np.arange(ROWS)
    floats = rng.standard_normal(ROWS)
    floats[:7] = np.nan, np.inf, -np.inf, -0.0, 5e-324, 1.7976931348623157e308, -3
    times = np.datetime64("1969-12-31T23:59:30", "ns") + numbers * 1_000_000_001
    return {
        "x": rng.standard_normal((ROWS, 3)).astype("f4"),
        "id": [f"row {number}" for number in numbers],
        "text": [*TEXTS, *(f"text {number}" for number in range(ROWS - len(TEXTS)))],
        "label": pd.Categorical.from_codes(numbers % 4 - 1, ["dog", "cat", "émeu", "unused"]),
        "float": floats,
        "half": rng.random(ROWS).astype("f2"),
        "large": np.iinfo("i8").max - numbers * (2**58 + 1),
        "unsigned": np.iinfo("u8").max - numbers.astype("u8") * 3,
        "small": (numbers - 30).astype("i1"),
        "flag": numbers % 3 == 0,
        "seen": np.where(numbers % 7 == 1, np.datetime64("NaT"), times),
        "day": np.datetime64("2020-02-20") + numbers // 2,
        "lead": np.where(numbers == 2, np.timedelta64("NaT"), (numbers - 9).astype("m8[h]")),
        "grid": rng.integers(-9, 9, (ROWS, 2, 4), "i2"),
        "narrow": scipy.sparse.random_array((ROWS, 40), density=0.05, dtype="f8", format="csr", random_state=1),
        "wide": scipy.sparse.random_array((ROWS, 20_000), density=0.001, dtype="f4", format="csr", random_state=2),
        "complex": floats[::-1].clip(-9, 9) * 1j + numbers,
        "tokens": [np.arange(number % 5, dtype="i4") + number for number in numbers],
        "planes": [rng.random((number % 3 + 1, number % 4 + 1)) for number in numbers],
        "blob": [b"\0\xff" * (number % 4 + 1) for number in numbers],
        "photo": [png(rng.integers(0, 255, (2 + number % 2, 3, 3), "u1")) for number in numbers],
    }


def assert_same(found, expected, name):
    """Equal values, with missing ones in the same places, however a library spells those."""
    found = found.toarray() if scipy.sparse.issparse(found) else np.asarray(found)
    assert (name, found.shape) == (name, expected.shape)
    if expected.dtype == object:
        assert (name, [None if pd.isna(each) else each for each in found]) == (name, expected.tolist())
    else:
        assert (name, found.dtype.kind) == (name, expected.dtype.kind)
        np.testing.assert_array_equal(found, expected, name)
