"""Large float frames in .npz files to a Keras regression. PyTorch reads the same copy through to_torch()."""

import keras
from workloads import example_paths

import zarrloader as zl

raw, path, epochs = example_paths("frames", __doc__, scale=0.25)

repo = zl.ingest(raw, path)
repo.split({"train": 0.8, "test": 0.2})
labels = repo.stats("y", split="train")  # from the training rows alone, so that nothing leaks


def standardise(batch):
    return batch | {"y": ((batch["y"] - labels.mean) / labels.std).astype("float32")}


model = keras.Sequential(
    [
        keras.Input(repo.fields["x"].shape),
        keras.layers.Reshape((200, 700, 1)),
        keras.layers.AveragePooling2D((20, 35)),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(2),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "mse")
train, test = (repo.loader(split, 8, transform=standardise).to_keras("x", "y") for split in ("train", "test"))
model.fit(train, epochs=epochs, verbose=2)
print(f"unexplained variance: {model.evaluate(test, verbose=0):.3f}")
