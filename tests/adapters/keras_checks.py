"""Run by test_keras.py, once for each backend."""

import itertools

import keras
import numpy as np
import pytest
from keras import ops

import zarrloader as zl
from tests.loader.test_user_errors import failing_at


class Recorder(keras.layers.Layer):
    """Keeps, in its own state, the rows that training steps gave it."""

    def build(self, shape):
        self.rows = self.add_weight(shape=(4000,), initializer="zeros", trainable=False)
        self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.scale = self.add_weight(shape=(), initializer="ones")

    def compute_output_shape(self, shape):
        return (shape[0], 1)

    def call(self, rows, training=False):
        rows = ops.cast(rows, "float32")
        if training:
            places = ops.cast(self.count, "int32") + ops.arange(ops.shape(rows)[0], dtype="int32")
            self.rows.assign(ops.scatter_update(self.rows, places[:, None], rows))
            self.count.assign(self.count + ops.sum(ops.ones_like(rows)))
        return rows[:, None] * self.scale


def recorder(**options):
    model = keras.Sequential([keras.Input(()), Recorder()])
    model.compile(keras.optimizers.SGD(0.0), "mae", **options)
    return model


def seen(model):
    layer = model.layers[0]
    return layer.rows.numpy()[: int(layer.count.numpy())].astype(int).tolist()


def data(repo, split="train", batch_size=100, **options):
    return repo.loader(split, batch_size, return_rows=True, **options).to_keras("_row", "patient")


def orders(repo, *epochs):
    return list(itertools.chain(*(repo.manifest().order("train", epoch).tolist() for epoch in epochs)))


@pytest.mark.parametrize("error", [StopIteration, IndexError])
def test_an_error_in_a_transform_is_never_the_end_of_the_data(tmp_path, error):
    repo = zl.write({"x": np.arange(40)}, tmp_path / "r")
    dataset = repo.loader(None, 5, shuffle=False, transform=failing_at(32, error("mine"))).to_keras("x", "x")
    model = recorder()
    for call in (model.fit, model.evaluate):
        with pytest.raises(Exception, match="raised StopIteration|mine"):
            call(dataset, verbose=0)


@pytest.mark.parametrize("batch_size", [100, 500])
def test_fit_sees_each_epoch_in_its_order(built, batch_size):
    repo, model = built[0], recorder()
    history = model.fit(data(repo, batch_size=batch_size), epochs=3, validation_data=data(repo, "test"), verbose=0)
    assert seen(model) == orders(repo, 0, 1, 2)
    rows = repo.manifest().rows("test")
    assert history.history["val_loss"] == pytest.approx([np.abs(rows - rows // 25).mean()] * 3, rel=1e-4)


def test_predict_and_evaluate_line_up(built):
    repo, model = built[0], recorder(weighted_metrics=["mae"])
    rows, test = repo.manifest().rows("test"), data(repo, "test")
    for _ in range(2):
        assert model.predict(test, verbose=0)[:, 0].tolist() == rows.tolist()
    padded = model.evaluate(data(repo, "test", last="pad"), verbose=0, return_dict=True)
    assert padded["mae"] == pytest.approx(np.abs(rows - rows // 25).mean(), rel=1e-4)


def test_short_keras_epochs_go_on_through_the_pass(built):
    model = recorder()
    model.fit(data(built[0]), epochs=4, steps_per_epoch=5, verbose=0)
    assert seen(model) == orders(built[0], 0, 1)


@pytest.mark.parametrize("step", [13, 19, 20])
def test_resuming(built, step):
    repo, first, states = built[0], data(built[0]), []
    saver = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *a, **k: states.append(first.state_dict()))
    model = recorder()
    model.fit(first, initial_epoch=4, epochs=7, callbacks=[first.callback, saver], verbose=0)
    assert seen(model) == orders(repo, 4, 5, 6)
    second, model, state = data(repo), recorder(), states[step - 1]
    second.load_state_dict(state)
    model.fit(second, initial_epoch=state["epoch"], epochs=7, callbacks=[second.callback], verbose=0)
    assert seen(model) == orders(repo, 4, 5, 6)[step // 10 * 960 + step % 10 * 100 :]


def test_a_state_from_another_epoch_than_the_first_is_refused(built):
    dataset = data(built[0])
    dataset.set_epoch(2)
    dataset.load_state_dict(dataset.state_dict(consumed=3))
    with pytest.raises(zl.ZarrloaderError, match="initial_epoch=2"):
        recorder().fit(dataset, epochs=3, callbacks=[dataset.callback], verbose=0)


def test_several_inputs_an_autoencoder_and_class_weights(built):
    loader = built[0].loader("train", 200)
    inputs = {"a": keras.Input((16,), name="a"), "b": keras.Input((200,), name="b")}
    hidden = keras.layers.Dense(16)(keras.layers.concatenate(list(inputs.values())))
    for model, x in (
        (keras.Model(inputs, hidden), {"a": "x", "b": "counts"}),
        (keras.Model(list(inputs.values()), hidden), ["x", "counts"]),
    ):
        model.compile(keras.optimizers.Adam(0.01), "mse")
        losses = model.fit(loader.to_keras(x, "x"), epochs=2, verbose=0).history["loss"]
        assert losses[1] < losses[0]
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(6, activation="softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    weights = dict.fromkeys(range(6), 0.0)
    assert model.fit(loader.to_keras("x", "label"), class_weight=weights, verbose=0).history["loss"] == [0]
    with pytest.raises(zl.ZarrloaderError, match="Did you mean 'label'"):
        loader.to_keras("x", "lable")


def test_sequences_under_a_token_budget(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=200)
    repo = zl.write({"x": [np.full(rng.integers(1, 32), 1 + label) for label in labels], "y": labels}, tmp_path / "r")
    layers = [
        keras.layers.Embedding(3, 4, mask_zero=True),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(2),
    ]
    model = keras.Sequential([keras.Input((None,), dtype="int64"), *layers])
    model.compile(keras.optimizers.Adam(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    train = repo.loader(max_tokens=256, group_by_length=True, pad_multiple=16).to_keras("x", "y")
    model.fit(train, epochs=2, verbose=0)
    # The first two batches of this one have the same width.
    model.fit(
        repo.loader(batch_size=8, group_by_length=True, shuffle=False, pad_multiple=16).to_keras("x", "y"), verbose=0
    )
    in_order = repo.loader(batch_size=50, shuffle=False, pad_multiple=32).to_keras("x")
    assert model.predict(in_order, verbose=0).argmax(axis=1).tolist() == labels.tolist()


@pytest.mark.parametrize("batch_size", [8, 5])
def test_padding_has_no_weight_in_a_loss_for_each_step(tmp_path, batch_size):
    repo = zl.write({"x": np.arange(11, dtype="f4")[:, None], "y": np.arange(11) % 2}, tmp_path / "r")
    loader = repo.loader(batch_size=batch_size, sequence=8, last="pad")  # 4 samples
    steps = np.arange(4)[:, None] + np.arange(8)
    layer = keras.layers.Dense(2, kernel_initializer="zeros", bias_initializer="ones")
    model = keras.Sequential([keras.Input((8, 1)), layer])
    classes = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for target, loss, expected in (("x", "mse", ((steps - 1) ** 2).mean()), ("y", classes, np.log(2))):
        model.compile(loss=loss)
        assert model.evaluate(loader.to_keras("x", target), verbose=0) == pytest.approx(expected * 4 / batch_size)
