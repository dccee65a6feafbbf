"""Noise takes SGD out of a shallow minimum that holds GD: ``python examples/two_valleys.py FIGURE.png``.

Row ``i`` has the loss ``(w^2 - 1)^2 + tilt[i] * w``. The tilts are generated, with a mean of 0.8, so the mean loss has
a shallow valley near ``w = 0.9`` and a deep one near ``w = -1.1``.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import schuss

TILTS = np.random.default_rng(0).normal(0, 4, 200)
TILTS += 0.8 - TILTS.mean()
METHODS = {"gd": "all", "sgd, batch 20": 20, "sgd, batch 1": 1}


def loss(w, tilts):
    return (w**2 - 1) ** 2 + tilts.mean() * w


def gradient(w, tilts):
    return 4 * w * (w**2 - 1) + tilts.mean()


def descend(batch_size, seed):
    """Return ``w`` at the start and after each epoch."""
    path = [1.5]
    options = {"optimizer": "sgd", "learning_rate": schuss.CosineDecay(0.03), "batch_size": batch_size, "seed": seed}
    schuss.minimize(gradient, path[0], TILTS, epochs=40, callback=lambda e: path.append(float(e["params"])), **options)
    return np.array(path)


def main(picture):
    figure = Figure((9.2, 3.4), layout="constrained")
    valleys = figure.add_subplot(1, 2, 1, xlabel="w", ylabel="mean loss")
    paths = figure.add_subplot(1, 2, 2, xlabel="epochs", ylabel="w")
    grid = np.linspace(-1.7, 1.6, 200)
    valleys.plot(grid, loss(grid, TILTS), color="grey")
    looks = zip(("#0072B2", "#009E73", "#D55E00"), "oDs", (12, 6, 7), strict=True)
    for (name, batch_size), (color, marker, size) in zip(METHODS.items(), looks, strict=True):
        runs = [descend(batch_size, seed) for seed in range(20)]
        escaped = sum(run[-1] < 0 for run in runs)
        print(f"{name}: {escaped} of 20 seeds end in the deep valley; the first at w = {runs[0][-1]:.3f}")
        valleys.plot(runs[0][-1], loss(runs[0][-1], TILTS), marker, color=color, markersize=size)
        paths.plot(runs[0], color=color, marker=marker, markevery=(size % 8, 8), label=name)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(picture, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])
