"""Multinomial logistic regression on MNIST, with default options."""

import gzip

import numpy as np
import pytest

import schuss


def load_digits(directory, split):
    def read_idx(name, header_bytes):
        return np.frombuffer(
            gzip.decompress((directory / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header_bytes
        )

    return read_idx("images-idx3", 16).reshape(-1, 784).astype(np.float32), read_idx("labels-idx1", 8)


@pytest.mark.parametrize(("divisor", "options", "min_accuracy"), [(255, {"standardize": False}, 0.924), (1, {}, 0.92)])
def test_multinomial_fit_converges_and_classifies_test_digits(shared_data, divisor, options, min_accuracy):
    (X, y), (test_X, test_y) = (load_digits(shared_data / "mnist", split) for split in ("train", "t10k"))
    model = schuss.train(X / divisor, y, loss="log_loss", **options)
    accuracy = model.evaluate(test_X / divisor, test_y)["accuracy"]
    print(f"accuracy {accuracy:.4f}")
    assert model.converged
    assert accuracy >= min_accuracy
