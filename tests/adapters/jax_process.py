"""One of two JAX processes, with three CPU devices each. This pair runs every scenario."""

import sys
import warnings
from functools import cache, partial

import jax
import keras
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import zarrloader as zl

repo, odd, address, process = zl.open(sys.argv[1]), zl.open(sys.argv[2]), sys.argv[3], int(sys.argv[4])
warnings.simplefilter("error", zl.ZarrloaderWarning)
# JAX has no setting for this, and would listen on the host name's address.
client = jax._src.xla_bridge._jax
client.make_gloo_tcp_collectives = partial(client.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize(address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address)

#: Numbers 0, 1 and 4 are process 0's, and 2, 3 and 5 process 1's.
DEVICES = np.array(jax.devices())[[0, 1, 3, 4, 2, 5]]
X = repo.read(slice(None))["x"]


def sharding(devices, *axes):
    return NamedSharding(Mesh(DEVICES[np.array(devices)], ("data", "model")), P(*axes))


def batches(given, split="train", repo=repo, batch_size=40, **options):
    return repo.loader(split, batch_size, fields=["x"], return_rows=True, **options).to_jax(given)


@cache
def gathering(mesh):
    return jax.jit(lambda values: values, out_shardings=NamedSharding(mesh, P()))


def whole(array):
    return np.asarray(gathering(array.sharding.mesh)(array))


def check_global_batches(given, ranks):
    """Each step holds the order's next rows, and every device has its slice of just those rows."""
    order, step = repo.manifest().order("train", 0), 40 * ranks
    found = batches(given)
    assert len(found) == 960 // step
    for start, batch in zip(range(0, 960, step), found, strict=True):
        rows = whole(batch["_row"])
        assert sorted(rows) == sorted(order[start : start + step])
        assert batch["x"].shape == (step, 16)
        for name, expected in [("_row", rows), ("x", X[rows])]:
            for shard in batch[name].addressable_shards:
                np.testing.assert_array_equal(shard.data, expected[shard.index])


def check_shardings():
    across_rows, across_columns = [[0, 1], [2, 3]], [[0, 2], [1, 3]]
    check_global_batches(sharding([[0], [1], [2], [3]], "data"), 2)
    check_global_batches(sharding([[0], [2], [1], [3]], "data"), 2)
    check_global_batches(sharding(across_rows, "data", "model"), 2)
    check_global_batches(sharding([[2, 3], [0, 1]], "data", "model"), 2)
    check_global_batches(sharding([[0, 1, 2, 3]], None, "model"), 1)
    check_global_batches(sharding(across_columns, "data", "model"), 1)
    check_global_batches(sharding(across_columns, "data"), 1)
    check_global_batches(sharding(across_rows), 1)
    # Both axes lie across the processes.
    check_global_batches(sharding([[0, 2], [3, 1]], "data", "model"), 1)
    check_global_batches(sharding([[0, 2], [3, 1]], ("data", "model")), 2)


def check_a_state_moves_between_shardings():
    first, second = batches(sharding([[0, 1], [2, 3]], "data")), batches(sharding([[0, 2], [1, 3]], "data"))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    rest = np.concatenate([whole(batch["_row"]) for batch in second])
    assert rest.tolist() == repo.manifest().order("train", 0)[80:].tolist()


def check_a_sharding_within_the_process():
    own = next(iter(batches(jax.local_devices()[0])))["_row"]
    assert own.tolist() == repo.manifest().order("train", 0)[process:80:2].tolist()


def check_refusals():
    by_rows, replicated = sharding([[0, 1], [2, 3]], "data"), sharding([[0, 2], [1, 3]], "data")
    assert len(batches(by_rows, rank=process, world_size=2)) == 12
    assert sum(whole(batch["_valid"]).sum() for batch in batches(by_rows, "test", odd, last="pad")) == 239
    for words, make in [
        ("rank 0 of 1 along the batch axis", lambda: batches(replicated, rank=process, world_size=2)),
        ("of 2 along the batch axis", lambda: batches(by_rows, world_size=1)),
        ("hold different numbers of rows", lambda: batches(sharding([[0], [1], [2]], "data"))),
        ("share some of their rows but not all", lambda: batches(sharding([[0, 1], [4, 2], [3, 5]], "data"))),
        ("239 rows for 2 ranks", lambda: batches(by_rows, "test", odd)),
        ("without axes", lambda: list(batches(by_rows, transform=lambda batch: np.array(batch["x"].sum())))),
    ]:
        with pytest.raises(zl.ZarrloaderError, match=words):
            make()


def distribute(devices, **options):
    mesh = keras.distribution.DeviceMesh(np.shape(devices), ("batch", "model"), DEVICES[np.array(devices)])
    layouts = keras.distribution.LayoutMap(mesh)
    distribution = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch", **options)
    keras.distribution.set_distribution(distribution)


def check_keras():
    def data(door, **options):
        return getattr(repo.loader("test", 40, last="drop", **options), door)("x", "patient")

    def mean_patient(dataset):
        model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile("sgd", "mae")
        return model.evaluate(dataset, verbose=0)

    expected = pytest.approx((repo.manifest().rows("test") // 25).mean(), rel=1e-5)
    made_early = data("to_keras")
    with pytest.raises(zl.ZarrloaderError, match="after setting it"):
        data("to_tf")

    distribute([[0, 1], [2, 3]])
    for refused in (partial(data, "to_tf"), partial(data, "to_keras"), partial(mean_patient, made_early)):
        with pytest.raises(zl.ZarrloaderError, match="auto_shard_dataset=False"):
            refused()
    assert mean_patient(data("to_tf", world_size=1)) == expected  # Keras alone shards it

    for devices, steps in [([[0, 1], [2, 3]], 3), ([[0, 2], [1, 3]], 6)]:
        distribute(devices, auto_shard_dataset=False)
        for door in ("to_tf", "to_keras"):
            assert len(data(door)) == steps and mean_patient(data(door)) == expected, (devices, door)


check_shardings()
check_a_state_moves_between_shardings()
check_a_sharding_within_the_process()
check_refusals()
check_keras()
