import itertools

import jax
import numpy as np
import pytest
import tensorflow as tf
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import zarrloader as zl
from tests.support import rows_of, same_bits

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("door", ["to_torch", "to_tf", "to_jax"])
def test_every_framework_gets_the_same_order_and_takes_the_same_state(built, door):
    repo = built[0]
    loader = repo.loader("train", 100, return_rows=True)
    batches, orders = getattr(loader, door)(), [repo.manifest().order("train", epoch).tolist() for epoch in range(4)]
    assert [rows_of(batches) for _ in range(3)] == orders[:3] and loader.epoch == 3
    head, state = rows_of(itertools.islice(batches, 4)), loader.state_dict()
    loader.set_epoch(0)
    loader.load_state_dict(state)
    assert head + rows_of(batches) == orders[3] and len(rows_of(batches)) == 960


def test_tf_data_knows_its_cardinality_and_shapes(built):
    repo, arrays = built
    dataset = repo.loader("test", 100, last="pad").to_tf("counts", "label")
    assert dataset.cardinality() == 3
    assert [spec.shape for spec in dataset.element_spec] == [(100, 200), (100,), (100,)]
    assert sum(float(tf.reduce_sum(weights)) for _, _, weights in dataset.prefetch(2).repeat(2)) == 480
    options = {"fields": ["counts", "name"], "sparse": True}
    batch, rows = next(iter(repo.loader("test", **options).to_tf())), repo.manifest().rows("test")
    same_bits(tf.sparse.to_dense(batch["counts"]).numpy(), arrays["counts"][rows])
    assert batch["name"][0].numpy().decode() == arrays["name"][rows[0]]
    halved = repo.loader("test", transform=lambda batch: {"z": batch["x"][:, :8].astype("f2")}).to_tf("z")
    assert halved.element_spec == tf.TensorSpec((None, 8), tf.float16)


def test_jax_shards_batches(built):
    repo, arrays = built
    sharding = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data", None))
    batch = next(iter(repo.loader("train", 64, return_rows=True).to_jax(sharding)))
    assert [len(batch[name].sharding.device_set) for name in ("x", "label")] == [4, 4]
    same_bits(np.asarray(batch["x"]), arrays["x"][np.asarray(batch["_row"])])
    with pytest.raises(zl.ZarrloaderError, match='last="pad"'):
        list(repo.loader("test", 6).to_jax(sharding))


def test_jax_warns_before_it_narrows(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.full((4, 2), 0.1), big=np.full(4, 2**40), small=np.arange(4))
    batches = zl.ingest(tmp_path / "a.npz", tmp_path / "repo").loader().to_jax()
    with pytest.warns(zl.ZarrloaderWarning, match="big from int64 to int32, x from float64 to float32, which"):
        next(iter(batches))
    with jax.enable_x64():
        same_bits(np.asarray(next(iter(batches))["x"]), np.full((4, 2), 0.1))
