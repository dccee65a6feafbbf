"""Learn from a generated stream whose slope jumps halfway: ``python examples/online.py FIGURE.png``."""

import sys

import numpy as np
from matplotlib.figure import Figure

import schuss

CHUNKS, ROWS = 200, 20
RATES = {"decaying rate": schuss.InverseDecay(0.02, gamma=0.01), "constant rate": 0.02}


def stream():
    """Yield chunks of rows, each with the slope that made it."""
    rng = np.random.default_rng(0)
    for chunk in range(CHUNKS):
        slope, X = 2 if chunk < CHUNKS // 2 else -1, rng.normal(size=(ROWS, 1))
        yield slope, X, slope * X[:, 0] + 1 + rng.normal(0, 0.5, ROWS)


def follow(rate):
    """Yield the model's slope after each chunk. No row is seen twice."""
    model = None
    for _, X, y in stream():
        if model is None:
            model = schuss.train(X, y, learning_rate=rate, batch_size=1, epochs=1, standardize=False)
        else:
            model.update(X, y)
        yield model.coef[0]


def main(picture):
    figure = Figure((6, 3.4), layout="constrained")
    ax = figure.add_subplot(xlabel="rows seen", ylabel="slope")
    seen, truth = ROWS * np.arange(1, CHUNKS + 1), np.array([slope for slope, _, _ in stream()])
    ax.plot(seen, truth, ":", color="black", label="true slope", zorder=3)
    print("RMS error of the slope in the 1,000 rows before the jump, and in the last 1,000")
    for (name, rate), color, dash in zip(RATES.items(), ("#0072B2", "#D55E00"), ("--", "-"), strict=True):
        slopes = np.array(list(follow(rate)))
        ax.plot(seen, slopes, dash, color=color, label=name)
        errors = np.sqrt(np.square(slopes - truth).reshape(4, -1).mean(axis=1))
        print(f"{name}  {errors[1]:.3f}  {errors[3]:.3f}")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(picture, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])
