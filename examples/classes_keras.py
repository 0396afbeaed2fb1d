"""MATLAB v7.3 files in class folders, one sample each, to a Keras CNN. The paths may also be gs:// URLs."""

import keras
from workloads import example_paths

import zarrloader as zl

raw, path, epochs = example_paths("classes", __doc__, scale=0.1)

repo = zl.ingest(raw, path)  # train/ and eval/ become splits, and the folders below them labels
repo.split({"train": 0.8, "val": 0.2}, within="train", stratify="label")

model = keras.Sequential(
    [
        keras.Input(repo.fields["signal"].shape),
        keras.layers.Reshape((100, 100, 1)),
        keras.layers.AveragePooling2D(4),
        keras.layers.Conv2D(16, 5, activation="relu"),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(len(repo.categories("label")), activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])

train, val, evaluation = (repo.loader(split, 8).to_keras("signal", "label") for split in ("train", "val", "eval"))
model.fit(train, validation_data=val, epochs=epochs, callbacks=[train.callback], verbose=2)
print(f"accuracy: {model.evaluate(evaluation, verbose=0)[1]:.3f}")
