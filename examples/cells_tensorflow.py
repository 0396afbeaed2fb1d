"""A loom of genes by cells to a classifier and an autoencoder, through tf.data, and the embeddings to AnnData."""

import numpy as np
import tensorflow as tf
from workloads import example_paths

import zarrloader as zl

raw, path, epochs = example_paths("cells", __doc__, scale=0.05)
tf.keras.utils.set_random_seed(0)

repo = zl.ingest(raw, path)  # cells become rows, stored sparsely
repo.split({"train": 0.8, "test": 0.1, "eval": 0.1}, stratify="ClusterName")
(genes,), layers = repo.fields["x"].shape, tf.keras.layers


def normalise(batch):
    return batch | {"x": np.log1p(batch["x"], dtype=np.float32)}


def dataset(split, y):
    return repo.loader(split, 32, transform=normalise).to_tf("x", y).prefetch(2)


classes = len(repo.categories("ClusterName"))
classifier = tf.keras.Sequential(
    [tf.keras.Input((genes,)), layers.Dense(classes, "softmax", kernel_initializer="zeros")]
)
classifier.compile(tf.keras.optimizers.Adam(3e-4), "sparse_categorical_crossentropy", metrics=["accuracy"])
classifier.fit(dataset("train", "ClusterName"), epochs=epochs, shuffle=False, verbose=2)

encoder = tf.keras.Sequential([tf.keras.Input((genes,)), layers.Dense(8)])
autoencoder = tf.keras.Sequential([encoder, layers.Dense(genes)])
autoencoder.compile("adam", "mse")
autoencoder.fit(dataset("train", "x"), validation_data=dataset("eval", "x"), epochs=epochs, shuffle=False, verbose=2)
print(f"accuracy: {classifier.evaluate(dataset('test', 'ClusterName'), verbose=0)[1]:.3f}")


def embed(batch):
    return {"embedding": encoder(batch["x"]).numpy()}


repo = repo.map(embed, replace=True, fields="x", transform=normalise)  # another encoder replaces the embeddings
out = path.with_suffix(".h5ad")
repo.export(out)  # the counts stay sparse in X, the clusters are in obs, and the embedding is in obsm
print(f"wrote {out}, for anndata.read_h5ad")
