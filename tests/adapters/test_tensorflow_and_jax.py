import itertools
import json

import jax
import numpy as np
import pytest
import tensorflow as tf
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import zarrloader as zl
from tests.loader.saved_states import FIXTURE, loader_for
from tests.loader.test_user_errors import failing_at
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


@pytest.mark.parametrize("door", ["to_torch", "to_tf", "to_jax"])
@pytest.mark.parametrize("error", [StopIteration(), tf.errors.OutOfRangeError(None, None, "mine")], ids=type)
def test_no_framework_takes_an_error_in_a_transform_for_the_end(tmp_path, door, error):
    loader = zl.write({"x": np.arange(20)}, tmp_path / "r").loader(None, 5, transform=failing_at(12, error))
    with pytest.raises(Exception, match="raised StopIteration|mine"):
        list(getattr(loader, door)())


def test_on_several_workers_tf_data_has_no_length_and_a_pass_is_an_epoch(built, monkeypatch):
    repo, cluster = built[0], {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 1}}))
    dataset = repo.loader("train", 100, return_rows=True).to_tf()
    assert dataset.cardinality() == tf.data.UNKNOWN_CARDINALITY
    for epoch in range(2):
        assert rows_of(dataset) == repo.manifest().order("train", epoch)[1::2].tolist()


def test_tf_data_never_cuts_an_epoch_that_a_state_has_made_longer():
    loader = loader_for("gaps", rank=0, world_size=1)
    dataset = loader.to_tf()
    loader.load_state_dict(json.loads((FIXTURE / "expected.json").read_text())["gaps"]["state"])
    with pytest.raises(tf.errors.OpError, match="before calling to_tf"):
        list(dataset)


def test_inputs_alone_come_in_the_order_that_was_asked_for(tmp_path):
    repo = zl.write({"x": np.arange(20)}, tmp_path / "r")
    assert next(iter(repo.loader(shuffle=False).to_tf("x"))).numpy().tolist() == list(range(20))
    assert next(iter(repo.loader(shuffle=True).to_tf("x"))).numpy().tolist() == repo.manifest().order("all", 0).tolist()


def test_jax_shards_batches(built):
    repo, arrays = built
    sharding = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data", None))
    batch = next(iter(repo.loader("train", 64, return_rows=True).to_jax(sharding)))
    assert [len(batch[name].sharding.device_set) for name in ("x", "label")] == [4, 4]
    same_bits(np.asarray(batch["x"]), arrays["x"][np.asarray(batch["_row"])])
    with pytest.raises(zl.ZarrloaderError, match='last="pad"'):
        list(repo.loader("test", 6).to_jax(sharding))


def test_jax_refuses_integers_that_do_not_fit(tmp_path):
    batches = zl.write({"big": np.full(4, 2**40)}, tmp_path / "repo").loader().to_jax()
    with pytest.raises(zl.ZarrloaderError, match=f"big has the value {2**40}, which does not fit JAX's int32"):
        next(iter(batches))
    with jax.enable_x64():
        same_bits(np.asarray(next(iter(batches))["big"]), np.full(4, 2**40))


def test_jax_warns_before_it_rounds(tmp_path):
    batches = zl.write({"x": np.full((4, 2), 0.1), "small": np.arange(4)}, tmp_path / "repo").loader().to_jax()
    with pytest.warns(zl.ZarrloaderWarning, match="narrows x from float64 to float32, which"):
        next(iter(batches))
    with jax.enable_x64():
        same_bits(np.asarray(next(iter(batches))["x"]), np.full((4, 2), 0.1))


def test_jax_keeps_a_shardings_kind_of_memory(built):
    sharding = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"), memory_kind="pinned_host")
    assert next(iter(built[0].loader("train", 64).to_jax(sharding)))["x"].sharding.memory_kind == "pinned_host"


def test_jax_heeds_the_consumers_default_device(built):
    batches = built[0].loader("test", 120).to_jax()
    for device in jax.devices()[1:3]:
        with jax.default_device(device):
            assert {batch["x"].device for batch in batches} == {device}


def test_tf_config_outranks_other_variables(built, monkeypatch):
    config = {"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 0}}
    for name, value in {"TF_CONFIG": json.dumps(config), "RANK": "0", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert len(rows_of(built[0].loader("test", return_rows=True).to_tf())) == 240
