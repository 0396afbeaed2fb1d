"""Both kernels against plain Python, and against each other. test_builds.py runs this file under the sanitizers."""

import ctypes
import errno
import os

import numpy as np
import pytest
from google_crc32c import value as crc32c
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernel.plans import UNTOUCHED, place_of, random_case, save
from zarrloader.kernel import compiled, plain
from zarrloader.kernel.plan import CHECKSUM, LENGTH, ChunkEncoding, Job, KernelThreads, Placement, Ranges, Status

both = pytest.mark.parametrize("kernel", [compiled, plain], ids=["compiled", "numpy"])
SEEDS = range(60)


def run(kernel, job, threads=3):
    (statuses,) = kernel.run([job], KernelThreads(threads)).statuses
    return statuses


def cases_with_chunks(folder):
    return ((seed, case) for seed in SEEDS if len((case := random_case(seed, folder)).job.chunks))


@both
def test_any_plan_gives_the_stored_values(kernel, tmp_path):
    for seed in range(200):
        case = random_case(seed, tmp_path)
        assert not run(kernel, case.job, threads=1 + seed % 4).any(), seed
        assert case.result() == case.expected, seed


@both
def test_several_jobs_run_in_one_call(kernel, tmp_path):
    cases = []
    for seed in range(12):
        (tmp_path / str(seed)).mkdir()
        cases.append(random_case(seed, tmp_path / str(seed)))
    outcome = kernel.run([case.job for case in cases], KernelThreads(4))
    assert not np.concatenate(outcome.statuses).any()
    assert [case.result() for case in cases] == [case.expected for case in cases]


def test_numcodecs_decodes_where_it_does_not_export_blosc(tmp_path, monkeypatch):
    address = ctypes.cast(compiled.THROUGH_NUMCODECS, ctypes.c_void_p).value
    monkeypatch.setattr(compiled, "decompressor", lambda: address)
    cases = 0
    for seed, case in cases_with_chunks(tmp_path):
        cases += case.job.encoding.compressed
        assert not run(compiled, case.job).any() and case.result() == case.expected, seed
    assert cases > 10


def test_checksums_agree_with_another_library_at_every_length():
    data = np.random.default_rng(0).bytes(40_000)
    for size in [*range(1, 1100), 12_287, 12_288, 12_289, 24_583, 39_990]:
        content = data[size % 7 :][:size]
        stored = content + crc32c(content).to_bytes(4, "little")
        nothing = Placement(Ranges(np.zeros(0, int), None, np.zeros(0, int)), ())
        table = np.array([[0, 0, size + 4, crc32c(content), 0]])
        assert not run(compiled, Job([stored], table, ChunkEncoding(size, 1, True, False), nothing)).any(), size


@both
def test_a_flipped_bit_fails_its_own_chunk_and_no_other(kernel, tmp_path):
    for seed, case in cases_with_chunks(tmp_path):
        rng = np.random.default_rng(seed)
        chunk = rng.integers(len(case.job.chunks))
        file, start = place_of(case, chunk)
        last = case.job.chunks[chunk, LENGTH] - 1
        file[start + rng.choice([0, rng.integers(last), last])] ^= 1 << rng.integers(8)
        save(case)
        expected = np.where(np.arange(len(case.job.chunks)) == chunk, Status.MISMATCH, Status.DONE)
        assert run(kernel, case.job).tolist() == expected.tolist(), seed


@both
def test_a_chunk_that_is_cut_short_or_missing_fails(kernel, tmp_path):
    for seed, case in cases_with_chunks(tmp_path):
        file, start = place_of(case, -1)
        del file[start + np.random.default_rng(seed).integers(case.job.chunks[-1, LENGTH]) :]
        save(case)
        assert run(kernel, case.job)[-1] == Status.MISMATCH, seed
        if isinstance(case.job.source, tuple):
            list(map(os.unlink, case.job.source))
            assert set(run(kernel, case.job)) == {errno.ENOENT}, seed


@both
def test_garbage_under_a_good_checksum_is_refused_or_stays_in_bounds(kernel, tmp_path):
    verdicts = set()
    for seed, case in cases_with_chunks(tmp_path):
        rng = np.random.default_rng(seed)
        file, start = place_of(case, 0)
        size = case.job.chunks[0, LENGTH] - 4
        for _ in range(8):
            # Blosc's header and its table of blocks come first.
            file[start + rng.integers(min(size, rng.choice([16, 40, size])))] = rng.integers(256)
            case.job.chunks[0, CHECKSUM] = checksum = crc32c(bytes(file[start : start + size]))
            file[start + size : start + size + 4] = checksum.to_bytes(4, "little")
            save(case)
            verdicts.add(run(kernel, case.job)[0])
    assert verdicts == {Status.DONE, Status.UNDECODABLE}


def test_a_wrong_plan_writes_nothing_outside_its_targets(tmp_path):
    wild = [-(2**63), -1, 0, 1, 2**31, 2**40, 2**62, 2**63 - 1]
    verdicts = set()
    for seed, case in cases_with_chunks(tmp_path):
        rng = np.random.default_rng(seed)
        guarded = [np.full(len(target) + 256, UNTOUCHED, np.uint8) for target in case.job.placement.targets]
        placement = case.job.placement._replace(targets=tuple(memory[128:-128] for memory in guarded))
        arrays = [case.job.chunks.reshape(-1), *(array for array in placement.ranges if array is not None)]
        for _ in range(12):
            array = arrays[rng.integers(len(arrays))]
            at = rng.integers(len(array))
            before, array[at] = array[at], rng.choice([*wild, array[at] + 1, array[at] - 1])
            verdicts.update(run(compiled, case.job._replace(placement=placement)))
            array[at] = before
        assert all((memory[:128] == UNTOUCHED).all() and (memory[-128:] == UNTOUCHED).all() for memory in guarded)
    assert {Status.OUT_OF_BOUNDS, Status.MISMATCH} < verdicts


def test_arrays_that_do_not_fit_together_are_refused(tmp_path):
    job = next(case.job for _, case in cases_with_chunks(tmp_path))
    ranges, targets, _ = job.placement
    frozen = np.frombuffer(bytes(8), np.uint8)
    for wrong in (
        job._replace(placement=job.placement._replace(ranges=ranges._replace(places=ranges.places[1:]))),
        job._replace(placement=job.placement._replace(targets=(*targets, frozen))),
        job._replace(encoding=job.encoding._replace(chunk_entries=0)),
        job._replace(chunks=job.chunks[:, :4].copy()),
    ):
        with pytest.raises(ValueError):
            run(compiled, wrong)


@both
def test_a_stopped_crew_runs_nothing(kernel, tmp_path):
    case = next(case for _, case in cases_with_chunks(tmp_path))
    pool = KernelThreads(2)
    pool.stop()
    assert set(kernel.run([case.job], pool).statuses[0]) == {Status.NOT_RUN} and set(case.result()) == {UNTOUCHED}


def test_no_file_stays_open(tmp_path):
    before = len(os.listdir("/dev/fd"))
    for _, case in cases_with_chunks(tmp_path):
        run(compiled, case.job)
    assert len(os.listdir("/dev/fd")) == before


@both
@pytest.mark.parametrize("dtype", ["?", "f2", "i4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(0, 5), (7, 33), (300, 4001)])
def test_sparse_rows_expand_bit_for_bit(kernel, dtype, shape):
    rng = np.random.default_rng(0)
    kept = rng.random(shape) < 0.1
    dense = np.zeros(shape, dtype)
    dense[kept] = rng.choice([-0.0, 1, 2, 7], kept.sum())
    out = np.ones(shape, dtype)
    kernel.expand(dense[kept], np.nonzero(kept)[1], np.append(0, kept.sum(axis=1).cumsum()), out)
    assert out.tobytes() == dense.tobytes()


@both
@pytest.mark.parametrize("dtype", ["?", "f2", "i4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (7, 33), (3001, 80), (40, 5000)])
def test_columns_become_rows(kernel, dtype, shape):
    rows = np.random.default_rng(0).integers(100, size=shape).astype(dtype)
    out = np.ones(shape, dtype)
    kernel.interleave(list(rows.T), out)
    assert out.tobytes() == rows.tobytes()


@both
@given(
    st.integers(0, 70), st.integers(0, 70), st.sampled_from(["?", "f2", "i4", "f8", "c16"]), st.sampled_from("CF"),
    st.sampled_from([0, 0.01, 0.3, 1]), st.integers(0, 2),
)  # fmt: skip
def test_dense_rows_become_sparse_ones(kernel, rows, width, dtype, order, density, cut):
    rng = np.random.default_rng(rows)
    dense = ((rng.random((rows, width)) < density) * rng.integers(1, 99, (rows, width))).astype(dtype, order)[cut:]
    values, columns, offsets = kernel.sparsify(dense)
    assert values.tobytes() == dense[dense != 0].tobytes()
    assert columns.tolist() == np.nonzero(dense)[1].tolist()
    assert offsets.tolist() == [0, *np.count_nonzero(dense, axis=1).cumsum()]


@both
def test_a_negative_zero_is_a_value(kernel):
    assert kernel.sparsify(np.array([[0.0, -0.0]]))[1].tolist() == [1]


@pytest.mark.parametrize(("marks", "values", "rows"), [(2, 6, 2), (1, 5, 2), (1, 7, 2), (1, 6, 4), (1, 6, 0)])
def test_sparse_rows_of_another_size_are_refused(marks, values, rows):
    targets = np.empty(values), np.empty(values, np.int32), np.empty(rows + 1, np.int64)
    with pytest.raises(ValueError, match=r"wrong length|do not match"):
        compiled.native.sparsify(np.ones(6), np.full(marks, 255, np.uint8), 8, False, *targets)


@both
@given(st.lists(st.lists(st.integers(1, 999), max_size=6), min_size=1, max_size=8), st.sampled_from(["u2", "f8"]))
def test_ragged_rows_are_followed_by_zeros(kernel, rows, dtype):
    counts = np.array([len(row) for row in rows])
    out = np.ones((len(rows), 6), dtype)
    kernel.pad_rows(np.array([value for row in rows for value in row], dtype), np.cumsum(counts) - counts, counts, out)
    assert out.tolist() == [row + [0] * (6 - len(row)) for row in rows]


@pytest.mark.parametrize(("start", "count"), [(-1, 1), (0, -1), (0, 4), (3, 3), (2**62, 1)])
def test_ragged_rows_that_point_outside_are_refused(start, count):
    with pytest.raises(IndexError):
        compiled.pad_rows(np.ones(5), np.array([start]), np.array([count]), np.empty((1, 3)))


@given(st.tuples(*[st.integers(1, 12) | st.integers(1, 300)] * 4), st.sampled_from([(), (3,)]))
@example((3, 70_001, 2, 1), (3,))
@example((70_001, 3, 1, 2), ())
def test_pictures_are_resized_to_the_same_pixels_as_by_pillow(sizes, channels):
    noise = np.random.default_rng(0).integers(0, 256, (*sizes[:2], *channels), np.uint8)
    for pixels in (noise, noise | 255):
        np.testing.assert_array_equal(
            compiled.resize(pixels, *sizes[2:]), plain.resize(pixels, *sizes[2:]), strict=True
        )


@pytest.mark.parametrize(
    ("shape", "dtype"), [((0, 2, 3), "u1"), ((2, 2, 5), "u1"), ((2, 2, 1, 1), "u1"), ((2, 2), "u2")]
)
def test_what_is_no_picture_is_not_resized(shape, dtype):
    with pytest.raises(ValueError, match="impossible picture"):
        compiled.resize(np.zeros(shape, dtype), 3, 3)


@both
@given(st.lists(st.integers(0, 9), max_size=40), st.sets(st.integers(0, 9)), st.sampled_from(["u2", "i4"]))
def test_marked_columns_are_found(kernel, columns, marked, dtype):
    marks = np.isin(np.arange(10), list(marked))
    found = kernel.marked_places(np.array(columns, dtype), marks)
    assert found.tolist() == [place for place, column in enumerate(columns) if column in marked]
    with pytest.raises(IndexError):
        kernel.marked_places(np.array([*columns, 10], dtype), marks)


def test_a_column_of_another_length_is_refused():
    with pytest.raises(ValueError, match="wrong length"):
        compiled.interleave([np.ones(3), np.ones(2)], np.empty((3, 2)))


@pytest.mark.parametrize(
    ("columns", "offsets"), [([0, 3], [0, 2]), ([-1, 0], [0, 2]), ([0, 1], [0, 3]), ([0, 1], [2, 1])]
)
def test_sparse_rows_that_point_outside_are_refused(columns, offsets):
    with pytest.raises(IndexError):
        compiled.expand(np.ones(2), np.array(columns), np.array(offsets), np.empty((1, 3)))


@both
@given(st.lists(st.integers(0, 5000) | st.integers(0, 2**40) | st.integers(-(2**63), 2**63 - 1), max_size=50))
def test_sorting_is_stable(kernel, values):
    ascending, places = kernel.sort_with_places(np.array(values, np.int64))
    assert list(zip(ascending.tolist(), places.tolist())) == sorted((value, at) for at, value in enumerate(values))


@both
@given(st.lists(st.integers(0, 300), min_size=1, max_size=30), st.integers(1, 40), st.randoms(use_true_random=False))
def test_the_chunks_that_ranges_touch(kernel, edges, chunk_entries, random):
    edges = np.sort(edges)
    assert kernel.list_chunks(edges, None, chunk_entries).tolist() == sorted(set(edges // chunk_entries))
    picked = np.sort(random.choices(range(len(edges) - 1), k=len(edges) - 1)).astype(int)
    starts, stops = edges[picked], edges[picked + 1]
    touched = {entry // chunk_entries for start, stop in zip(starts, stops) for entry in range(start, stop)}
    assert kernel.list_chunks(starts, stops, chunk_entries).tolist() == sorted(touched)


@given(st.integers(0, 3000), st.integers(1, 50), st.integers(0, 2**40), st.sampled_from([2**64 - 1, 0xF << 60 | 0xFFF]))
def test_lanes_are_mixed_alike_even_where_keys_tie(count, lanes, start, mask):
    keys = np.random.PCG64(count).random_raw(count) & np.uint64(mask)
    rows = np.arange(count) * 3
    assert compiled.mix_lanes(rows, keys, lanes, start).tolist() == plain.mix_lanes(rows, keys, lanes, start).tolist()


@both
def test_files_are_created_once_and_written_in_place(kernel, tmp_path):
    old, new, missing = (bytes(tmp_path / name) for name in ("old", "new", "missing"))
    (tmp_path / "old").write_bytes(b"abcd")
    assert kernel.create_files([old, new], [9, 5]) == [errno.EEXIST, 0]
    assert kernel.write_in_files([old, missing, new], [1, 0, 3], [b"XY", b"Z", b"Z"]) == [0, errno.ENOENT, 0]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old": b"aXYd", "new": b"\0\0\0Z\0"}
