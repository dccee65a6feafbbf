"""A trained network, and its predictions. They need no compiled kernel, so prediction starts without Numba."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from schuss.backends import scoring
from schuss.data.blocks import Array, Block, Matrix
from schuss.data.device import get_device
from schuss.errors import OptionError, format_option
from schuss.network.architecture import Architecture, Layer
from schuss.network.inputs import InputEncoding
from schuss.parallel import limit_blas_threads, parallel_map

CHUNK_VALUES = 2**17
"""Rows are scored in chunks whose widest layer has this many values, which stay in the cache."""

MIN_CHUNK_ROWS = 128


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A multilayer perceptron with its parameter vector, and the regularization with which an update continues."""

    architecture: Architecture
    inputs: InputEncoding
    params: Array
    target_center: float
    target_unit: float
    """The outputs times this, plus ``target_center``, are scores in the target's units."""
    dropout: float
    weight_decay: float
    has_moving_average: bool

    def __reduce__(self) -> tuple[type["Network"], tuple[object, ...]]:
        """Pickle no cached property."""
        return Network, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers in float64. The last one gives scores in the target's units."""
        *hidden_layers, (weights, biases) = self.architecture.unpack_layers(self.params)
        return [*hidden_layers, Layer(weights * self.target_unit, biases * self.target_unit + self.target_center)]

    @cached_property
    def sparse_coef(self) -> Array:
        """The first layer's weights on the encoded features, of shape (units, features), and 0 for numeric ones."""
        inputs = self.inputs
        coef = np.zeros((inputs.feature_count, self.architecture.hidden_sizes[0]))
        coef[inputs.sparse_features] = self.architecture.view_embeddings(self.params) * inputs.sparse_scales[:, None]
        return coef.T

    def score_block(self, block: Block) -> Array:
        """Return the scores of rows that were encoded for training."""
        return self.compute_scores(block.X, self.sparse_coef, block.offset)

    def compute_scores(self, X: Matrix, sparse_coef: Array, offset: Array | None) -> Array:
        """Return the scores in float64, of shape (rows, outputs). The caller checks that they are finite.

        ``sparse_coef`` is the attribute of that name, with a column for any further feature of ``X``.
        """
        if get_device(X):
            raise OptionError(f"{format_option('model', 'mlp')} predicts on the CPU only. Copy the rows to the host.")
        block = Block(X)
        scores = np.empty((block.row_count, self.architecture.output_count))
        widest = max(self.architecture.dense_count, *self.architecture.hidden_sizes)
        chunk_size = max(CHUNK_VALUES // widest, MIN_CHUNK_ROWS)

        def score_chunk(start: int) -> None:
            chunk = block.slice_rows(start, start + chunk_size)
            scores[start : start + chunk_size] = self._propagate_rows(chunk.X, sparse_coef)

        if len(scores) <= chunk_size:
            score_chunk(0)
        else:
            with limit_blas_threads():
                parallel_map(score_chunk, range(0, len(scores), chunk_size))
        if offset is not None:
            scores += offset[:, None]
        return scores

    @np.errstate(all="ignore")
    def _propagate_rows(self, X: Matrix, sparse_coef: Array) -> Array:
        first_layer, *later_layers = self.layers
        sums: Array = self.inputs.compute_dense_inputs(X) @ first_layer.weights[: self.architecture.dense_count]
        if self.architecture.embedding_count:
            sums += scoring.compute_scores(X, sparse_coef, first_layer.biases)
        else:
            sums += first_layer.biases
        # An activation would hide an infinite sum.
        is_finite = np.isfinite(sums[:, 0])
        for weights, biases in later_layers:
            if self.architecture.activation == "tanh":
                np.tanh(sums, out=sums)
            else:
                np.maximum(sums, 0, out=sums)
            sums = sums @ weights
            sums += biases
        sums[~is_finite] = np.nan
        return sums
