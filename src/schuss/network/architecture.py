"""The sizes of a network, and the layout of its parameters in one flat vector."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array

PANEL_WIDTH = 16
"""The units of a layer are stored in panels of this many, which is one cache line of float32."""


class Layer(NamedTuple):
    """A layer that computes ``inputs @ weights + biases``. ``weights`` has shape (inputs, units)."""

    weights: Array
    biases: Array


class LayerLayout(NamedTuple):
    """A layer's parameters, from ``offset`` on: ``unit_count / PANEL_WIDTH`` panels of shape (input_count + 1, 16).

    The last row of a panel holds its biases. The counts include the padding units, whose parameters stay 0.
    """

    offset: int
    input_count: int
    unit_count: int

    @property
    def stop(self) -> int:
        return self.offset + (self.input_count + 1) * self.unit_count

    def view_panels(self, params: Array) -> Array:
        """Return a view of the layer in the vector ``params``, of shape (panels, input_count + 1, PANEL_WIDTH)."""
        return params[self.offset : self.stop].reshape(-1, self.input_count + 1, PANEL_WIDTH)


def round_to_panels(unit_count: int) -> int:
    """Return ``unit_count`` rounded up to a multiple of `PANEL_WIDTH`."""
    return -(-unit_count // PANEL_WIDTH) * PANEL_WIDTH


@dataclass(frozen=True)
class Architecture:
    """A multilayer perceptron whose first layer takes ``dense_count`` dense and ``embedding_count`` sparse inputs.

    The parameter vector holds the layers in order, and then a row of first-layer weights for each sparse input.
    """

    dense_count: int
    embedding_count: int
    hidden_sizes: tuple[int, ...]
    output_count: int
    activation: str
    dtype: str

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        """The number of inputs, of units in each hidden layer, and of outputs."""
        return self.dense_count + self.embedding_count, *self.hidden_sizes, self.output_count

    @cached_property
    def layouts(self) -> list[LayerLayout]:
        layouts = []
        offset = 0
        input_count = self.dense_count
        for size in self.layer_sizes[1:]:
            layouts.append(LayerLayout(offset, input_count, round_to_panels(size)))
            offset = layouts[-1].stop
            input_count = layouts[-1].unit_count
        return layouts

    @property
    def embedding_offset(self) -> int:
        return self.layouts[-1].stop

    @property
    def stored_count(self) -> int:
        """The length of the parameter vector, padding included."""
        return self.embedding_offset + self.embedding_count * self.layouts[0].unit_count

    @property
    def parameter_count(self) -> int:
        """The number of weights and biases."""
        return sum((input_count + 1) * size for input_count, size in itertools.pairwise(self.layer_sizes))

    def view_embeddings(self, params: Array) -> Array:
        """Return a view of the sparse inputs' weights in the vector ``params``, of shape (embedding_count, units)."""
        table = params[self.embedding_offset :].reshape(self.embedding_count, self.layouts[0].unit_count)
        return table[:, : self.hidden_sizes[0]]

    def pack_layers(self, layers: Sequence[Layer]) -> Array:
        """Return the parameter vector of ``layers``. The first one's weights have the dense inputs first."""
        params = np.zeros(self.stored_count, self.dtype)
        self.view_embeddings(params)[...] = layers[0].weights[self.dense_count :]
        for layout, (weights, biases) in zip(self.layouts, layers, strict=True):
            dense_weights = weights[: layout.input_count]
            matrix = np.zeros((layout.input_count + 1, layout.unit_count), self.dtype)
            matrix[: len(dense_weights), : len(biases)] = dense_weights
            matrix[-1, : len(biases)] = biases
            layout.view_panels(params)[...] = matrix.reshape(len(matrix), -1, PANEL_WIDTH).transpose(1, 0, 2)
        return params

    def unpack_layers(self, params: Array) -> list[Layer]:
        """Invert `pack_layers`, into new float64 arrays."""
        layers = []
        sizes = itertools.pairwise((self.dense_count, *self.layer_sizes[1:]))
        for layout, (input_count, size) in zip(self.layouts, sizes, strict=True):
            matrix = layout.view_panels(params).transpose(1, 0, 2).reshape(layout.input_count + 1, -1)
            layers.append(Layer(matrix[:input_count, :size].astype(float), matrix[-1, :size].astype(float)))
        layers[0] = layers[0]._replace(weights=np.concatenate([layers[0].weights, self.view_embeddings(params)]))
        return layers

    def create_weight_mask(self) -> Array:
        """Return a Boolean vector that is False at the biases, which are neither penalized nor decayed."""
        mask = np.ones(self.stored_count, bool)
        for layout in self.layouts:
            layout.view_panels(mask)[:, -1] = False
        return mask
