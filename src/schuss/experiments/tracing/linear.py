"""The trace of a linear model."""

import math

import numpy as np

from schuss.data.blocks import Array
from schuss.experiments.in_memory import InMemoryProblem
from schuss.experiments.recording import RunOutcome, Update, record_updates
from schuss.experiments.tracing.base import describe_predictions
from schuss.features.encoder import Encoder
from schuss.options import Settings
from schuss.solvers.config import SolverConfig
from schuss.solvers.initialization import initialize_parameters


class TracedLinearModel:
    """A `TracedModel` that shows the coefficients and any intercepts, in standardized coordinates."""

    def __init__(self, encoder: Encoder, in_memory: InMemoryProblem, settings: Settings) -> None:
        problem = in_memory.problem
        self._encoder = encoder
        self._in_memory = in_memory
        self._settings = settings
        self._problem = problem
        self._is_shown = np.ones(problem.shape, bool)
        self._is_shown[:, -1] = problem.objective.fit_intercept
        self.config = SolverConfig.from_settings(settings, problem.loss)
        self.initial_params = initialize_parameters(problem, settings.initial, self.config)
        self.row_count = problem.row_count
        self.parameter_count = math.prod(problem.shape)
        self.loss_work = problem.row_count * in_memory.estimate_row_work()

    def get_parameter_names(self) -> list[str]:
        encoder = self._encoder
        features = [""] if encoder.feature_count == 1 else [f"[{name}]" for name in encoder.feature_names]
        outputs = [""]
        if self._problem.data_fit.output_count > 1 and encoder.classes is not None:
            outputs = [f"[{label}]" for label in encoder.classes]
        names = [[*(f"w{output}{name}" for name in features), f"b{output}"] for output in outputs]
        return list(np.array(names, dtype=object)[self._is_shown])

    def record_updates(self, max_update_count: int) -> tuple[list[Update], RunOutcome]:
        return record_updates(self._problem, self._in_memory.operator.block, self._settings, max_update_count)

    def get_values(self, params: Array) -> Array:
        values: Array = self._problem.transform.to_standardized(params)[self._is_shown]
        return values

    def compute_gradient(self, params: Array, row_indices: Array) -> Array:
        transform = self._problem.transform
        loss_gradient = self._in_memory.compute_batch_gradient(transform.to_stored(params), row_indices)
        gradient = loss_gradient + self._problem.penalty.compute_l2_gradient(params)
        values: Array = transform.gradient_to_standardized(gradient)[self._is_shown]
        return values

    def describe_batch(self, params: Array, row_indices: Array) -> dict[str, Array]:
        data_fit = self._problem.data_fit
        scores = self._in_memory.compute_scores(self._problem.transform.to_stored(params), row_indices)
        targets = self._in_memory.operator.transform_targets(data_fit.target_transform).target
        return describe_predictions(data_fit, row_indices, scores, targets[row_indices])

    def compute_objective(self, params: Array) -> float:
        return self._problem.compute_value(params).objective
