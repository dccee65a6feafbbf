"""Experiments on a network of 128 hidden units: ``python examples/mnist_network.py EXPERIMENT DIRECTORY [FIGURE.png]``.

EXPERIMENT is ``optimizers``, ``batch_sizes`` or ``noise``. DIRECTORY holds the MNIST files that mnist.py describes.
"""

import sys

import numpy as np
from mnist import read

import schuss

NETWORK = {"model": "mlp", "hidden_sizes": 128, "loss": "log_loss", "standardize": False}
SEEDS = [0, 1, 2]
SUBSET_SIZE = 5120  # a multiple of each batch size, since a short last batch would add noise
TARGET_LOSS = 0.01


def compare_optimizers(train, test, figure_path):
    """Run SGD and Adam at each of six rates, on all the images."""
    rates = [1e-4, 1e-3, 0.01, 0.1, 1, 10]
    options = {"optimizer": ["sgd", "adam"], "learning_rate": rates, "batch_size": 64, "epochs": 5, "seed": SEEDS}
    result = schuss.compare(*train, validation=test, **options, **NETWORK)
    print(result)
    result.save(figure_path, y=["loss", "validation_accuracy"], x="learning_rate")


def compare_batch_sizes(train, test, figure_path):
    """Run SGD for the same number of epochs at each batch size and rate, on a subset of the images."""
    images, digits = (array[:SUBSET_SIZE] for array in train)
    options = {"batch_size": [4, 16, 64, 256], "learning_rate": [0.025, 0.1, 0.4], "epochs": 10, "seed": SEEDS}
    result = schuss.compare(images, digits, validation=test, **options, **NETWORK)
    print(result)
    result.save(figure_path, y=["loss", "validation_accuracy"], x="batch_size")


def measure_noise_effect(train, test):
    """Run SGD at one rate until the training loss is `TARGET_LOSS`, so that the runs differ only in their noise."""
    images, digits = (array[:SUBSET_SIZE] for array in train)
    options = {"optimizer": "sgd", "learning_rate": 0.1, "epochs": 1000, "monitor": "full"}
    options["callback"] = lambda record: record["loss"] <= TARGET_LOSS
    print("batch size  updates  training loss  test accuracy  range over seeds")
    for batch_size in (4, 16, 64, 256):
        models = [
            schuss.train(images, digits, batch_size=batch_size, seed=seed, **options, **NETWORK) for seed in SEEDS
        ]
        update_count = np.mean([model.history["step"][-1] for model in models])
        loss = np.mean([model.objective for model in models])
        accuracies = [model.evaluate(*test)["accuracy"] for model in models]
        accuracy_range = f"{min(accuracies):.2%} to {max(accuracies):.2%}"
        print(f"{batch_size:10}  {update_count:7,.0f}  {loss:13.4f}  {np.mean(accuracies):13.2%}  {accuracy_range}")


EXPERIMENTS = {"optimizers": compare_optimizers, "batch_sizes": compare_batch_sizes, "noise": measure_noise_effect}

if __name__ == "__main__":
    name, directory, *figure_paths = sys.argv[1:]
    EXPERIMENTS[name](read(directory, "train"), read(directory, "t10k"), *figure_paths)
