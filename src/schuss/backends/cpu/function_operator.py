"""The operator behind `schuss.minimize`: a user's gradient function, called on batches of the user's arrays."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from schuss.backends.cpu.epochs.dense_update import make_dense_update
from schuss.backends.cpu.epochs.epoch_kernel import FIRST_PARAM_COLUMN, LOSS_COLUMN
from schuss.backends.queries import OptimizerState, UpdateConfig
from schuss.data.blocks import Array
from schuss.data.parameter_tree import ParameterTree
from schuss.errors import DataError
from schuss.formulas.update import SNAPSHOT_PARAMS

type Batch = Sequence[Any]
"""The same rows of each of the user's arrays, which may be of any type that supports row indexing."""

type UserFunction = Callable[..., Any]
"""``function(params, *batch)``"""

type UpdateObserver = Callable[[Array, float, Array], None]
"""Receives each update's row indices and learning rate, and the parameters after it."""


def _take_rows(array: Any, rows: Array) -> Any:
    """Return ``array[rows]``. ``take`` is faster, but copies the whole of an array that is not C-contiguous."""
    return array.take(rows, 0) if type(array) is np.ndarray and array.flags.c_contiguous else array[rows]


class FunctionOperator:
    """Evaluates the user's functions. Parameters have shape (1, size); the functions get copies in their ``tree``."""

    def __init__(
        self, gradient_function: UserFunction, loss_function: UserFunction | None, tree: ParameterTree, data: Batch
    ) -> None:
        self.gradient_function = gradient_function
        self.loss_function = loss_function
        self.tree = tree
        self.data = data
        self.row_count = int(data[0].shape[0]) if data else 1
        self.observe_update: UpdateObserver | None = None

    def with_data(self, data: Batch) -> "FunctionOperator":
        """Return an operator for the same functions on other arrays."""
        return FunctionOperator(self.gradient_function, self.loss_function, self.tree, data)

    def take_rows(self, row_indices: Array) -> Batch:
        """Return some rows of each of the user's arrays."""
        return [_take_rows(array, row_indices) for array in self.data]

    def compute_gradient(self, params: Array, batch: Batch) -> Array:
        """Return the gradient of the mean loss on ``batch``, as a new array of shape (1, size)."""
        return self.tree.flatten(self.gradient_function(self.tree.unflatten(params), *batch), "The gradient")

    def compute_mean_loss(self, params: Array) -> float:
        """Return `compute_loss` on all rows."""
        return self.compute_loss(params, self.data)

    def compute_loss(self, params: Array, batch: Batch) -> float:
        """Return the mean loss on ``batch``, or NaN if there is no loss function."""
        if self.loss_function is None:
            return np.nan
        loss = np.asarray(self.loss_function(self.tree.unflatten(params), *batch), dtype=float)
        if loss.size != 1:
            raise DataError(f"The loss must be one number, the batch's mean, not an array of shape {loss.shape}.")
        return float(loss.item())

    def count_rows(self, config: UpdateConfig) -> int:
        return self.row_count

    def run_epochs(self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, keys: Array) -> Array:
        """Do what `BlockOperator.run_epochs` does. The penalty is always 0."""
        update = make_dense_update(config, state)
        step_rates = iter(rates.tolist()) if len(rates) > 1 else itertools.repeat(float(rates[0]))
        epoch_totals = np.zeros((len(keys), FIRST_PARAM_COLUMN))
        for epoch, epoch_keys in enumerate(keys):
            loss_sum = 0.0
            for batch, row_indices in self._iterate_batches(config.batch_size, epoch_keys):
                loss_sum += self.compute_loss(state.params, batch) * len(row_indices)
                gradient = self.compute_gradient(state.params, batch)
                if len(state.snapshot):
                    gradient -= self.compute_gradient(state.snapshot[SNAPSHOT_PARAMS], batch)
                rate = next(step_rates)
                update(gradient, step, rate)
                if self.observe_update:
                    self.observe_update(row_indices, rate, state.params)
                step += 1
            epoch_totals[epoch, LOSS_COLUMN] = loss_sum
        return epoch_totals

    def _iterate_batches(self, batch_size: int, epoch_keys: Array) -> Iterator[tuple[Batch, Array]]:
        """Yield one epoch's batches with their row indices, shuffled unless ``epoch_keys`` is empty."""
        is_shuffled = len(epoch_keys) > 0 and batch_size < self.row_count
        row_count = self.row_count
        order = np.random.default_rng(epoch_keys).permutation(row_count) if is_shuffled else np.arange(row_count)
        for start in range(0, row_count, batch_size):
            row_indices = order[start : start + batch_size]
            if is_shuffled:
                yield self.take_rows(row_indices), row_indices
            else:
                yield [array[start : start + batch_size] for array in self.data], row_indices
