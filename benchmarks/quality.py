"""Does the order matter? One model trained on class-sorted rows under four orders, and the mixing picture."""

import shutil

import matplotlib
import numpy as np

import zarrloader as zl
from benchmarks.measure import PROJECT, table
from zarrloader.explore.batch_classes import classes_by_order
from zarrloader.explore.pictures import class_colours
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.split_view import SplitView
from zarrloader.order.shuffle_score import mixing_score

matplotlib.use("agg")
import matplotlib.pyplot as plt  # noqa: E402

ROWS, WIDTH, BATCH, SEEDS = 1 << 19, 128, 256, 5
PICTURES = PROJECT / "docs" / "images"


def _orders(repo, seed):
    ours = repo.split(seed=seed, window="32MB", epochs=0)
    settings, rng = ours.summary()["order"], np.random.default_rng(seed)
    blocks = rng.permutation(np.arange(ROWS).reshape(-1, settings["block_rows"]))
    step = settings["window_blocks"]
    return {
        "true shuffle": rng.permutation(ROWS),
        "zarrloader": ours.order("all", 0),
        "random windows": np.concatenate(
            [rng.permutation(blocks[i : i + step].ravel()) for i in range(0, len(blocks), step)]
        ),
        "chunk, then rows": rng.permuted(blocks, axis=1).ravel(),
    }


def _losses(x, y, order, held_x, held_y):
    """Softmax regression by SGD, with the held-out loss every 32 steps."""

    def probabilities(rows):
        scores = rows @ weights + bias
        scores = np.exp(scores - scores.max(axis=1, keepdims=True))
        return scores / scores.sum(axis=1, keepdims=True)

    classes = y.max() + 1
    weights, bias, losses = np.zeros((WIDTH, classes), "f4"), np.zeros(classes, "f4"), []
    for step, rows in enumerate(order.reshape(-1, BATCH), 1):
        error = probabilities(x[rows])
        error[np.arange(BATCH), y[rows]] -= 1
        weights -= 0.3 * x[rows].T @ error / BATCH
        bias -= 0.3 * error.mean(axis=0)
        if step % 32 == 0:
            losses.append(-np.log(probabilities(held_x)[np.arange(len(held_y)), held_y] + 1e-30).mean())
    return losses


def mixing_picture(work):
    np.savez(
        work / "picture.npz",
        x=np.random.default_rng(0).random((1 << 20, 256), np.float32),
        label=np.arange(1 << 20) * 10 >> 20,
    )
    repo = zl.ingest(work / "picture.npz", work / "quality.zarr", overwrite=True)
    (work / "picture.npz").unlink()
    figure, axes = plt.subplots(1, 3, figsize=(10, 2.4), layout="constrained")
    split = SplitView(repo.manifest().__committed__(), "all")
    labels = read_labels(split.store, "label")
    orders = [np.arange(split.rows), repo.manifest().order("all"), np.random.default_rng(0).permutation(split.rows)]
    for axis, strip, order in zip(axes, classes_by_order(split, labels, BATCH), orders):
        score = mixing_score([labels.codes[order]], labels.sizes(split.members), BATCH)
        axis.imshow(class_colours(10)[strip.batches.T], aspect="auto", interpolation="nearest")
        axis.set(title=f"{strip.name}: {score:.2f}", xticks=[], yticks=[], xlabel="batches through the epoch")
    axes[0].set_ylabel("classes in a batch")
    figure.savefig(PICTURES / "mixing.png", dpi=100)


def _compare(work, classes, axis):
    """Draw each order's losses, and yield its row of the table."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.2, (classes, WIDTH))
    y, held_y = np.arange(ROWS) * classes // ROWS, np.arange(5000) % classes
    x, held_x = ((centres[k] + rng.standard_normal((len(k), WIDTH))).astype("f4") for k in (y, held_y))
    np.savez(work / "quality.npz", x=x, label=y)
    repo, curves, scores = zl.ingest(work / "quality.npz", work / "quality.zarr", overwrite=True), {}, {}
    for seed in range(SEEDS):
        for name, order in _orders(repo, seed).items():
            curves.setdefault(name, []).append(_losses(x, y, order, held_x, held_y))
            scores.setdefault(name, []).append(mixing_score([y[order]], np.bincount(y), BATCH))
    axis.set(xlabel="step", ylabel="held-out loss", title=f"{classes} sorted classes")
    for name, runs in curves.items():
        steps, last = 32 * np.arange(1, len(runs[0]) + 1), np.array(runs)[:, -1]
        axis.plot(steps, np.mean(runs, axis=0), label=name)
        axis.fill_between(steps, np.min(runs, axis=0), np.max(runs, axis=0), alpha=0.2)
        yield classes, name, f"{np.mean(scores[name]):.2f}", f"{last.mean():.3f} ± {last.std():.3f}"


def run(work, repeats, report):
    PICTURES.mkdir(exist_ok=True)
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    rows = [row for classes, axis in zip((20, 100), axes) for row in _compare(work, classes, axis)]
    axes[0].legend()
    figure.savefig(PICTURES / "loss.png", dpi=100)
    report.section("Loss after one epoch", table(["Classes", "Order", "Mixing", "Held-out loss"], rows))
    mixing_picture(work)
    shutil.rmtree(work / "quality.zarr")
    (work / "quality.npz").unlink()
