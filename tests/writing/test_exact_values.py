"""What a program gives is stored exactly, or is refused."""

from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp

import zarrloader as zl
from tests.support import everything
from zarrloader.ingestion.objects.columns import column_of

ODD = 2**53 + 1


def taken(values):
    column = column_of("v", values)
    return column.read(0, column.rows).native()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([[2**63 + 1, 5], [3, 2]], np.array([[2**63 + 1, 5], [3, 2]], "u8")),
        ([np.array([ODD], "u8"), np.array([-1])], np.array([[ODD], [-1]])),
        ([[1e300, 2], [0.5, 2**60]], np.array([[1e300, 2], [0.5, 2**60]])),
        ([Decimal("0.1"), Decimal(2**60), Fraction(1, 4), None], np.array([0.1, 2**60, 0.25, np.nan])),
        ([pd.Timedelta(1500, "ns"), timedelta(1), None], np.array([1500, 86400 * 10**9, None], "m8[ns]")),
        ([np.timedelta64(3, "ns"), None], np.array([3, None], "m8[ns]")),
        ([pd.Timestamp(1500), pd.NaT], np.array([1500, None], "M8[ns]")),
        ([pd.Timestamp(2000, tz="CET"), date(1500, 1, 1)], np.array([2, np.datetime64("1500")], "M8[us]")),
        ([datetime(2024, 1, 1, 2, tzinfo=timezone(timedelta(hours=2)))], np.array(["2024"], "M8[us]")),
        (pl.Series([1500, None]).cast(pl.Datetime("ns")), np.array([1500, None], "M8[ns]")),
    ],
)
def test_values_of_a_list_are_kept(values, expected):
    np.testing.assert_array_equal(taken(values), expected, strict=True)


def test_large_integers_in_lists_of_different_lengths():
    assert [row.tolist() for row in taken([[2**63 + 1, 5], [], [7]])] == [[2**63 + 1, 5], [], [7]]


@pytest.mark.parametrize(
    "values",
    [
        [[ODD, 0.5]],
        [[[ODD], [np.nan]]],
        [[2**63 + 1, -1]],
        [[2**63 + 1], [-1]],
        [[ODD], [0.5, 1]],
        [[ODD], None],
        [np.array([ODD, 1]), np.array([0.5, 1])],
        [[np.array([ODD]), np.array([0.5])]],
        [np.ma.array([ODD, 1], mask=[False, True]), np.array([0.5, 1])],
        [np.array([1], "m8[s]"), np.array([1])],
        [np.array(["3000"], "M8[D]"), np.array([1], "M8[ns]")],
        [Decimal(ODD), Decimal(1)],
        [Decimal("0.12345678901234567890")],
        [Decimal("1e999")],
        [Fraction(1, 3)],
        [pd.Timestamp(1), date(1500, 1, 1)],
        [np.datetime64(1, "ns"), np.datetime64("3000-01-01")],
        [timedelta.max],
        [np.timedelta64(1, "s"), 2],
        ["a\0", "a"],
        pd.Series([ODD, None], dtype="Int64"),
        pd.Series([ODD, None], dtype=object).astype("category"),
        pl.Series([ODD, None]),
    ],
)
def test_values_that_would_change_are_refused(values):
    with pytest.raises(zl.ZarrloaderError, match=r"\bv\b"):
        taken(values)


@pytest.mark.parametrize(
    ("first", "later"),
    [([1], [0.5]), ([0.5], [ODD]), (np.ones(1, "f4"), [0.1]), ([date.today()], [pd.Timestamp(1)]), ([[0.5]], [[ODD]])],
)
def test_a_later_batch_of_a_wider_type_is_refused(tmp_path, first, later):
    with pytest.raises(zl.ZarrloaderError, match="Batch 1 .* does not fit"):
        zl.write([{"v": first}, {"v": later}], tmp_path / "r")


def test_a_correction_rounds_no_integer(tmp_path):
    with pytest.raises(zl.ZarrloaderError, match=f"{ODD} does not fit float64"):
        zl.write({"v": [0.5, 1.5]}, tmp_path / "r").add_fields({"v": [ODD]}, rows=[0], replace=True)


def spoilt(form, part, place, value):
    matrix = sp.csr_array(np.array([[1.0, 0, 2], [0, 5, 0]])).asformat(form)
    getattr(matrix, part)[place] = value
    return matrix


@pytest.mark.parametrize(
    "damage",
    [
        *(("csr", "indices", 1, column) for column in (3, -1, 65537)),
        ("csr", "indptr", 1, 9),
        ("csr", "indptr", 2, 9),
        ("csc", "indices", 0, 2),
        ("bsr", "indices", 0, 3),
        ("coo", "col", 0, 3),
    ],
)
def test_a_sparse_matrix_is_checked(tmp_path, damage):
    with pytest.raises(zl.ZarrloaderError, match="x is no valid sparse matrix"):
        zl.write({"x": spoilt(*damage)}, tmp_path / "r")
    sp.save_npz(tmp_path / "x.npz", spoilt(*damage), compressed=False)
    with pytest.raises(zl.ZarrloaderError, match="x.npz"):
        zl.ingest(tmp_path / "x.npz", tmp_path / "r")


def test_a_lazy_sparse_matrix_is_checked_as_it_is_read():
    class Lazy:
        shape, dtype = (2, 3), np.dtype(float)

        def __getitem__(self, rows):
            return sp.csr_array((1, 3)) if rows.stop == 1 else spoilt("csr", "indices", 2, 3)

    with pytest.raises(zl.ZarrloaderError, match="no valid sparse matrix"):
        taken(Lazy())


def test_stop_iteration_in_a_mapped_function_is_not_the_end(tmp_path):
    spent = iter([1.0, 2.0])
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        zl.write(map(lambda _: {"v": [next(spent)]}, range(3)), tmp_path / "r")  # noqa: C417
    assert not (tmp_path / "r").exists()


def test_stop_iteration_from_an_iterator_is_the_end(tmp_path):
    class Countdown:
        left = 2

        def __iter__(self):
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            return {"v": [self.left]}

    for number, batches in enumerate([Countdown(), map(dict, Countdown())]):
        assert everything(zl.write(batches, tmp_path / str(number)), "v").tolist() == [1, 0]


def test_stop_iteration_in_an_entry_is_not_swallowed(tmp_path):
    class Spent:
        def __array__(self, dtype=None, copy=None):
            raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        zl.write({"v": [np.ones(2), Spent(), np.ones(2)]}, tmp_path / "r")
