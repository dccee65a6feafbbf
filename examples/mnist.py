"""Train a digit classifier: ``python examples/mnist.py FOLDER FIGURE.png``.

FOLDER holds the four ``*-ubyte.gz`` files of the MNIST database, by LeCun, Cortes and Burges. They are at
https://yann.lecun.com/exdb/mnist/ and its mirrors.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

import schuss


def read(folder, part):
    """Return the pixels, from 0 to 1, and the digits. The IDX files start with headers of 16 and 8 bytes."""
    images = gzip.decompress(Path(folder, f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress(Path(folder, f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28 * 28)
    return pixels / np.float32(255), np.frombuffer(labels, np.uint8, offset=8)


def main(folder, picture):
    train, test = read(folder, "train"), read(folder, "t10k")
    common = {"loss": "log_loss", "standardize": False}  # the pixels share one scale already
    methods = {
        "gd": {"learning_rate": 0.5, "epochs": 10},
        "sgd": {"learning_rate": 0.1, "batch_size": 64, "epochs": 10},
        "adam": {"learning_rate": 1e-3, "batch_size": 64, "epochs": 10},
        "auto": {},
    }
    print("optimizer  epochs  objective  test accuracy")
    for optimizer, options in methods.items():
        model = schuss.train(*train, optimizer=optimizer, **options, **common)
        epochs, accuracy = model.history["epoch"][-1], model.evaluate(*test)["accuracy"]
        print(f"{optimizer:9}  {epochs:6}  {model.objective:9.4f}  {accuracy:13.2%}")
    model.plot(*test).savefig(picture, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])
