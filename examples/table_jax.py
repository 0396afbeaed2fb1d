"""Structured .npy files of float64 columns to a JAX classifier, testing on one file and losing no precision."""

import jax
import jax.numpy as jnp
from workloads import example_paths

import zarrloader as zl

jax.config.update("jax_enable_x64", True)
raw, path, epochs = example_paths("table", __doc__, scale=0.1)

repo = zl.ingest(raw, path, fields={"x": "f0..f79", "label": "label"})
repo.split(holdout="source_file=part_19.npy")


def loss(weights, batch):
    scores = jax.nn.log_softmax(batch["x"] @ weights)
    return -jnp.take_along_axis(scores, batch["label"][:, None], axis=1).mean()


@jax.jit
def step(weights, batch):
    return weights - 0.1 * jax.grad(loss)(weights, batch)


weights, train = jnp.zeros((80, 20)), repo.loader("train", 256, last="drop").to_jax()
for epoch in range(epochs):
    for batch in train:
        weights = step(weights, batch)
    print(f"epoch {epoch}: training loss {loss(weights, batch):.3f}")

# The generated files hold one class each, so the held-out file shows how a class never seen is scored.
test = repo.loader("test", 256).to_jax()
print(f"loss on the held-out file: {sum(loss(weights, batch) for batch in test) / len(test):.3f}")
print(f"accuracy: {((batch['x'] @ weights).argmax(1) == batch['label']).mean():.3f} on the last training batch")
