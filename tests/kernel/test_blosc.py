"""The kernel's own decoder against Blosc's. test_builds.py runs this file under the sanitizers."""

import numpy as np
import pytest
from numcodecs import blosc

from zarrloader.kernel import compiled, plain
from zarrloader.kernel.plan import ChunkEncoding, Job, KernelThreads, Placement, Ranges, Status
from zarrloader.store.codecs import BY_BIT, BY_BYTE, LZ4, UNSHUFFLED

rng = np.random.default_rng(0)
COUNT = 40_000
#: Together, these inputs give LZ4 every length of literals and of repeats, and every short distance.
VALUES = {
    "counts": rng.geometric(0.5, COUNT).astype("i4"),
    "counts as floats": rng.zipf(2, COUNT).astype("f4"),
    "indices": np.sort(rng.integers(0, 33_000, (20, COUNT // 20), "u2")).ravel(),
    "smooth": np.sin(np.arange(COUNT) / 200),
    "cycles": np.concatenate([np.tile(rng.integers(0, 256, n % 70 + 1, "u1"), n // 9 + 2) for n in range(400)]),
    "zeros": np.zeros(COUNT, "i8"),
    "complex": rng.integers(0, 3, COUNT).astype("c16"),
}
each_kind = pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)


def decoded(kernel, chunk, size):
    """The bytes, or None if the kernel refuses them."""
    out = np.empty(size, np.uint8)
    placement = Placement(Ranges(*np.array([[0], [size], [0]])), (out,))
    # In an allocation of its own, so that the sanitizers see a read beyond its end.
    source = np.frombuffer(chunk, np.uint8).copy()
    job = Job([source], np.array([[0, 0, len(chunk), 0, 0]]), ChunkEncoding(1, size, False, True), placement)
    ((status,),) = kernel.run([job], KernelThreads(1)).statuses
    assert status in (Status.DONE, Status.UNDECODABLE)
    return out.tobytes() if status == Status.DONE else None


@each_kind
@pytest.mark.parametrize("name", [b"lz4", b"lz4hc"])
def test_whatever_blosc_writes_is_read(values, name):
    for shuffle in (UNSHUFFLED, BY_BYTE, BY_BIT):
        for count, block_bytes in ((120, 0), (136, 0), (9001, 0), (COUNT, 0), (COUNT - 8, 2048)):
            part = values[:count]
            chunk = blosc.compress(part, name, 1, shuffle, block_bytes, part.itemsize)
            assert decoded(compiled, chunk, part.nbytes) == part.tobytes(), (shuffle, count)


@each_kind
@pytest.mark.parametrize("shuffle", [BY_BYTE, BY_BIT])
def test_a_damaged_chunk_is_refused_or_read_as_blosc_reads_it(values, shuffle):
    rng, part = np.random.default_rng(shuffle), values[:1024]
    intact = blosc.compress(part, b"lz4hc", 1, shuffle, 0, part.itemsize)
    for _ in range(150):
        chunk = bytearray(intact)
        if rng.random() < 0.2:
            del chunk[rng.integers(16, len(chunk)) :]
            chunk[12:16] = len(chunk).to_bytes(4, "little")
        else:
            chunk[rng.integers(min(len(chunk), rng.choice([40, 10_000])))] = rng.choice([0, 255, rng.integers(256)])
        ours, theirs = decoded(compiled, chunk, part.nbytes), decoded(plain, chunk, part.nbytes)
        assert ours is None or theirs is None or ours == theirs


@pytest.mark.parametrize("kernel", [compiled, plain], ids=["compiled", "numpy"])
@pytest.mark.parametrize("count", [32_768, 140_000])
def test_planes_that_barely_shrink_are_stored_raw_within_a_tenth(kernel, count):
    frame = np.outer(np.cos(np.linspace(0, 3, 200)), np.sin(np.linspace(1, 12, 700))).astype("f4").ravel()[:count]
    smallest, chunk = LZ4.compress(frame, 4), LZ4.encode(frame, 4)
    assert len(smallest) < len(chunk) <= 1.1 * len(smallest)
    assert decoded(kernel, chunk, frame.nbytes) == frame.tobytes()
