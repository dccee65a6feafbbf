"""Draw batches at one point, and measure how far their gradients are from the full gradient."""

import functools
import math
from collections.abc import Callable

import numpy as np

from schuss.backends.queries import DiagonalMetric
from schuss.data.blocks import Array
from schuss.errors import DataError, format_option
from schuss.experiments.in_memory import InMemoryNetwork, InMemoryProblem

# By default each batch size gets the number of samples that reads `SAMPLING_WORK` values, within these bounds.
MIN_SAMPLES = 30
MAX_SAMPLES = 2000
SAMPLING_WORK = 10**8

PARAMETER_WORK = 8
"""The cost of one parameter of a batch's gradient, in values read."""

# The gradients of single rows are computed for as many rows as have `ROW_GRADIENT_VALUES`, within these bounds.
MIN_ROW_GRADIENTS = 2000
MAX_ROW_GRADIENTS = 50_000
ROW_GRADIENT_VALUES = 5 * 10**8


class GradientSampler:
    """The gradients of any model. ``compute_gradient`` returns the mean over some of ``row_indices``.

    ``row_work`` is the cost of one row's gradient, in values read.
    """

    def __init__(self, compute_gradient: Callable[[Array], Array], row_indices: Array, row_work: float) -> None:
        self.row_count = len(row_indices)
        self._compute_gradient = compute_gradient
        self._row_indices = row_indices
        self._row_work = row_work
        self._full_gradient = compute_gradient(row_indices).astype(float)
        self.squared_norm = float(np.square(self._full_gradient).sum())
        if not math.isfinite(self.squared_norm):
            raise DataError(
                "The gradient overflows at these parameters. Check the data for NaN, and for a model set "
                f"{format_option('standardize', True)} or change {format_option('initial')}."
            )

    def compute_row_variance(self, rng: np.random.Generator) -> tuple[float, int]:
        """Return the variance of one row's gradient, and the number of rows that it is computed from."""
        count = int(np.clip(ROW_GRADIENT_VALUES / self._full_gradient.size, MIN_ROW_GRADIENTS, MAX_ROW_GRADIENTS))
        row_indices = self._row_indices if count >= self.row_count else self._draw_rows(count, rng)
        return float(np.mean([self._compute_squared_error(row) for row in row_indices[:, None]])), len(row_indices)

    def sample_squared_errors(self, batch_size: int, sample_count: int | None, rng: np.random.Generator) -> Array:
        """Return the squared distance from the full gradient for each of ``sample_count`` random batches."""
        batch_work = batch_size * self._row_work + PARAMETER_WORK * self._full_gradient.size
        sample_count = sample_count or int(np.clip(SAMPLING_WORK / batch_work, MIN_SAMPLES, MAX_SAMPLES))
        if batch_size == self.row_count:  # there is only one such batch
            return np.full(sample_count, self._compute_squared_error(self._row_indices))
        return np.array([self._compute_squared_error(self._draw_rows(batch_size, rng)) for _ in range(sample_count)])

    def _draw_rows(self, count: int, rng: np.random.Generator) -> Array:
        """Return ``count`` distinct random rows, in the stored order."""
        rows: Array = self._row_indices[np.sort(rng.choice(self.row_count, count, replace=False, shuffle=False))]
        return rows

    def _compute_squared_error(self, row_indices: Array) -> float:
        return float(np.square(self._compute_gradient(row_indices) - self._full_gradient).sum())


class LinearGradientSampler(GradientSampler):
    """The gradients of a linear model's loss, in standardized coordinates. The penalty's gradient has no variance."""

    def __init__(self, in_memory: InMemoryProblem, params: Array) -> None:
        self._in_memory = in_memory
        self._transform = in_memory.problem.transform
        self._stored_params = self._transform.to_stored(params)
        self._targets = in_memory.operator.transform_targets(in_memory.problem.objective.target_transform)
        super().__init__(self._compute_batch_gradient, self._targets.rows, in_memory.estimate_row_work())

    def compute_row_variance(self, rng: np.random.Generator) -> tuple[float, int]:
        """Return the exact variance from one pass, since a row's gradient is the loss's derivative times the row."""
        problem, operator = self._in_memory
        row_indices = self._targets.rows
        scores = self._in_memory.compute_scores(self._stored_params, row_indices)
        _, derivatives, _ = operator.compute_loss_terms(problem.data_fit, row_indices, scores)
        if self._targets.weight is not None:
            derivatives = derivatives * self._targets.weight[row_indices, None]
        precision = np.square(self._transform.inverse_scale)
        metric = DiagonalMetric(self._transform.center, precision[:-1], problem.feature_statistics.has_no_zeros)
        squared_row_norms = operator.compute_squared_norms(row_indices, metric) + precision[-1]
        second_moment = float(np.square(derivatives).sum(axis=1) @ squared_row_norms) / len(row_indices)
        return max(second_moment - self.squared_norm, 0.0), len(row_indices)

    def _compute_batch_gradient(self, row_indices: Array) -> Array:
        gradient = self._in_memory.compute_batch_gradient(self._stored_params, row_indices)
        return self._transform.gradient_to_standardized(gradient)


class NetworkGradientSampler(GradientSampler):
    """The gradients of a network's loss at its initial parameters, without dropout."""

    def __init__(self, in_memory: InMemoryNetwork) -> None:
        setup = in_memory.setup
        row_indices = in_memory.operator.transform_targets(setup.problem.base.objective.target_transform).rows
        compute_gradient = functools.partial(in_memory.compute_batch_gradient, setup.state.params)
        super().__init__(compute_gradient, row_indices, in_memory.estimate_row_work())
