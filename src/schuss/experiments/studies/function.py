"""Runs of `schuss.minimize` on one function."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from schuss.backends.cpu.function_operator import FunctionOperator
from schuss.data.blocks import Array
from schuss.data.parameter_tree import ParameterTree
from schuss.errors import DivergenceError
from schuss.experiments.studies.base import LossSurface, Run, make_initial_record
from schuss.experiments.studies.surface import MAX_PATH_UPDATES, compute_loss_surface, count_detailed_epochs
from schuss.functions.arguments import split_validation
from schuss.functions.minimize import minimize_function
from schuss.options import Settings
from schuss.solvers.config import SolverConfig
from schuss.solvers.state import EpochRecord, History

GRID_SIZE = 61
"""A user's function may have several minima, so its surface is finer than a convex objective's."""


class FunctionStudy:
    """A `Study` of a user's function. All its runs hold out the validation rows that ``settings`` selects."""

    minimum = None

    def __init__(self, operator: FunctionOperator, initial_params: Array, settings: Settings) -> None:
        self._operator, self._validation = split_validation(operator, settings)
        self._initial_params = initial_params
        self._has_path = initial_params.size == 2
        self.row_count = self._operator.row_count
        gradient = self._operator.compute_gradient(initial_params, self._operator.data)
        self._initial_record = make_initial_record(
            loss=self._operator.compute_mean_loss(initial_params),
            gradient_norm=float(np.linalg.norm(gradient)),
            validation_loss=self._validation.compute_mean_loss(initial_params) if self._validation else math.nan,
        )

    def describe_loss(self) -> str:
        loss_function = self._operator.loss_function
        if loss_function is None:
            return "was not given, so only the gradient's norm is measured."
        return f"is the function {getattr(loss_function, '__name__', type(loss_function).__name__)}."

    def run_optimizer(self, settings: Settings) -> Run:
        records: list[tuple[float, ...]] = [self._initial_record]
        epoch_points = [self._initial_params[0]]
        update_points: list[Array] = []

        def record_epoch(record: EpochRecord, params: Array) -> None:
            records.append(record)
            if self._has_path:
                epoch_points.append(params[0].copy())

        def record_update(row_indices: Array, rate: float, params: Array) -> None:
            if len(update_points) < MAX_PATH_UPDATES:
                update_points.append(params[0].copy())

        self._load_kernel(settings)
        operator = self._operator.with_data(self._operator.data)
        if self._has_path and not settings.average:
            operator.observe_update = record_update
        stop_reason = schedule = None
        with contextlib.suppress(DivergenceError):
            result, schedule = minimize_function(
                operator, self._initial_params, settings, self._validation, record_epoch
            )
            stop_reason = result.stop_reason
        history = History(records).to_columns()
        if operator.loss_function is None:
            del history["loss"]
        if update_points:
            epoch_count = count_detailed_epochs(history["step"])
            epoch_points[1 : epoch_count + 1] = update_points[: history["step"][epoch_count]]
        path = np.array(epoch_points) if self._has_path else None
        return Run(history, stop_reason, schedule, path, returns_best_epoch=bool(settings.patience))

    def compute_surface(self, runs: Sequence[Run]) -> LossSurface | None:
        if not self._has_path or self._operator.loss_function is None:
            return None

        def compute_loss(x: float, y: float) -> float:
            try:
                return self._operator.compute_mean_loss(np.array([[x, y]]))
            except (ArithmeticError, ValueError):  # the grid's margin may leave the function's domain
                return math.nan

        return compute_loss_surface(runs, compute_loss, None, self._operator.tree.get_element_names(), GRID_SIZE)

    def _load_kernel(self, settings: Settings) -> None:
        """Take one step on a zero gradient, so that the run's seconds exclude loading the optimizer's kernel."""
        optimizer = SolverConfig.from_settings(settings, None).optimizer
        options = {"optimizer": optimizer, "average": settings.average, "learning_rate": 1.0, "epochs": 1}
        operator = FunctionOperator(np.zeros_like, None, ParameterTree(0.0), ())
        minimize_function(operator, np.zeros((1, 1)), Settings.parse(options | {"progress": False}))
