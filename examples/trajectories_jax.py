"""HDF5 files of (trajectory, time, x, y, channel), to a JAX model of the next step, and its predictions in xarray."""

import jax
import jax.numpy as jnp
from workloads import example_paths

import zarrloader as zl

raw, path, epochs = example_paths("trajectories", __doc__, scale=0.02)

repo = zl.ingest(raw, path, sample_axis=(0, 1))
repo.split({"train": 0.8, "test": 0.2}, group="trajectory")

stats = repo.stats("u", keep="channel")
options = {"offsets": {"now": ("u", [0]), "next": ("u", [1])}, "fields": [], "transform": stats.standardise}
train = repo.loader("train", 32, last="drop", **options).to_jax()


def forecast(kernel, now):
    """One convolution over the periodic grid gives the change in a step."""
    wrapped = jnp.pad(now, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="wrap")
    return now + jax.lax.conv_general_dilated(wrapped, kernel, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))


@jax.jit
def step(kernel, batch):
    gradient = jax.grad(lambda kernel: jnp.mean((forecast(kernel, batch["now"][:, 0]) - batch["next"][:, 0]) ** 2))
    return kernel - 0.05 * gradient(kernel)


kernel = jnp.zeros((3, 3, 2, 2))
for _ in range(epochs):
    for batch in train:
        kernel = step(kernel, batch)


def predict(batch):
    return {"u_next": stats.restore(forecast(kernel, batch["u"]))}


repo = repo.map(predict, "test", replace=True, fields="u", transform=stats.standardise)

test = repo.to_xarray("test")
one = test.isel(sample=test.trajectory == test.trajectory[0])
truth = one.u.shift(sample=-1)
error, if_unchanged = (float(((guess - truth) ** 2).mean()) for guess in (one.u_next, one.u))
print(f"predictions have the axes {one.u_next.dims}")
print(f"error against forecasting no change: {error / if_unchanged:.3f}")
