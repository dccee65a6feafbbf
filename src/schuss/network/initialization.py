"""A network's initial parameters: random ones, or those that the option ``initial`` gives."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option
from schuss.network.architecture import Architecture, Layer
from schuss.network.inputs import HIGH, InputEncoding
from schuss.problem.problem import Problem

VARIANCE_GAIN = 1.0
"""A weight's variance is this over its layer's fan-in."""

OUTPUT_GAIN = 0.1
"""The same for the last layer, so that training starts near the null model."""

EMBEDDING_GAIN = 0.1
BIN_GAIN = 0.1


def draw_layers(problem: Problem, architecture: Architecture, inputs: InputEncoding, seed: int) -> list[Layer]:
    """Return layers with uniform weights, hidden biases near 0, and the null model's intercept as the output bias."""
    rng = np.random.default_rng(seed)
    layers: list[Layer] = []
    for fan_in, size in itertools.pairwise(architecture.layer_sizes):
        if not layers:
            variances = _compute_input_variances(problem, inputs)
        else:
            is_output = len(layers) == len(architecture.hidden_sizes)
            variances = np.full(fan_in, (OUTPUT_GAIN if is_output else VARIANCE_GAIN) / fan_in)
        weights = rng.random((fan_in, size), np.float32) * 2 - 1
        weights *= np.sqrt(3 * variances)[:, None]
        # With biases of 0, all units of a network on few inputs would bend at the origin.
        layers.append(Layer(weights, rng.uniform(-1, 1, size) * math.sqrt(variances.max())))
    layers[-1] = layers[-1]._replace(biases=problem.initial_model.intercept)
    return layers


def _compute_input_variances(problem: Problem, inputs: InputEncoding) -> Array:
    """Return the variance of each input's weights. Bins and embeddings start small, since they can fit noise."""
    is_bin = np.diff(inputs.columns.astype(np.intp), prepend=-1) == 0
    bin_counts = np.bincount(inputs.columns)[inputs.columns]
    gains = np.where(is_bin, BIN_GAIN / bin_counts / inputs.table[HIGH] ** 2, VARIANCE_GAIN)
    fan_in = float(len(inputs.numeric_features))
    if len(inputs.sparse_scales):
        fan_in += problem.feature_statistics.density[inputs.sparse_features].sum()
    variances: Array = np.concatenate([gains, np.full(len(inputs.sparse_scales), EMBEDDING_GAIN)]) / max(fan_in, 1.0)
    return variances


def parse_layers(initial: object) -> list[Layer]:
    """Return the option ``initial``, which must be two or more pairs of a weight matrix and its biases."""
    requirement = (
        f"With {format_option('model', 'mlp')}, {format_option('initial')} must be 'random', a network, or a list of "
        "(weights, biases) with a pair for each layer, of shapes (inputs, units) and (units,)"
    )
    try:
        pairs = initial if isinstance(initial, Sequence) and not isinstance(initial, str) else ()
        layers = [Layer(np.asarray(weights, float), np.asarray(biases, float)) for weights, biases in pairs]
    except (TypeError, ValueError):
        layers = []
    if len(layers) < 2 or any(weights.ndim != 2 or biases.shape != weights.shape[1:] for weights, biases in layers):
        raise OptionError(f"{requirement}.")
    if not all(np.isfinite(array).all() for layer in layers for array in layer):
        raise OptionError(f"{requirement}. It holds NaN or infinity.")
    return layers


def convert_layers(problem: Problem, architecture: Architecture, layers: list[Layer]) -> list[Layer]:
    """Check the shapes of given ``layers``, and convert their scores from the target's units to those of training."""
    shapes = [layer.weights.shape for layer in layers]
    expected = list(itertools.pairwise(architecture.layer_sizes))
    if shapes != expected:
        raise OptionError(f"The weights in {format_option('initial')} have shapes {shapes}, expected {expected}.")
    transform = problem.objective.target_transform
    *hidden_layers, (weights, biases) = layers
    return [*hidden_layers, Layer(weights / transform.unit, (biases - transform.center) / transform.unit)]
