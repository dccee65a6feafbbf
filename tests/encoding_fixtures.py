"""Fixtures that encode an input without training a model."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import sparse

from schuss.data.blocks import Csr
from schuss.features.datasets import encode_rows, open_training_data
from schuss.features.encoder import Encoder
from schuss.options import Settings


def to_dense(X):
    return sparse.csr_array((X.data, X.indices, X.indptr), X.shape).toarray() if isinstance(X, Csr) else np.array(X)


class Encoded(NamedTuple):
    encoder: Encoder
    X: np.ndarray
    y: np.ndarray

    @property
    def names(self):
        return list(self.encoder.feature_names)

    @property
    def notes(self):
        return "\n".join(self.encoder.notes)

    def column(self, name):
        return self.X[:, self.names.index(name)].tolist()

    def new_rows(self, data, **options):
        """Return new rows under this encoding, without the features for unseen levels."""
        batches = encode_rows(self.encoder, data, **options)
        return np.vstack([to_dense(batch.block.X) for batch in batches])[:, : self.encoder.feature_count]

    def assert_same(self, other):
        assert [name.lower() for name in self.names] == [name.lower() for name in other.names]
        np.testing.assert_allclose(self.X, other.X, rtol=1e-12)
        np.testing.assert_allclose(self.y, other.y, rtol=1e-12)


@pytest.fixture
def encode():
    def encode_data(data, target="y", task="auto", **options):
        with open_training_data(data, target, Settings.parse(options), task) as (encoder, source):
            blocks = [source.load_block(index) for index in range(len(source.block_sizes))]
            assert [block.row_count for block in blocks] == list(source.block_sizes)
            X = np.vstack([to_dense(block.X) for block in blocks])
            y = np.concatenate([block.target for block in blocks])
        return Encoded(encoder, X, y)

    return encode_data


@pytest.fixture
def write(tmp_path):
    """``write(text)`` saves text or bytes exactly as given, and returns the path."""

    def write_file(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def column_file(write):
    """``column_file(cells)`` saves a table of one column ``x`` beside a target."""
    return lambda cells, name="x": write(f"{name},y\n" + "".join(f'"{cell}",{n}.5\n' for n, cell in enumerate(cells)))
