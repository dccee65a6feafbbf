"""The trace of a model that is known only by its gradient function."""

import math

from schuss.backends.cpu.function_operator import FunctionOperator
from schuss.data.blocks import Array
from schuss.experiments.recording import RunOutcome, Update, UpdateRecorder
from schuss.functions.minimize import minimize_function
from schuss.options import Settings
from schuss.solvers.config import SolverConfig


class TracedFunction:
    """A `TracedModel` without predictions."""

    def __init__(self, operator: FunctionOperator, initial_params: Array, settings: Settings) -> None:
        self._operator = operator
        self._settings = settings
        self.config = SolverConfig.from_settings(settings, None)
        self.initial_params = initial_params
        self.row_count = operator.row_count
        self.parameter_count = initial_params.size
        self.loss_work = math.inf if operator.loss_function is None else operator.row_count * initial_params.size

    def get_parameter_names(self) -> list[str]:
        return self._operator.tree.get_element_names()

    def record_updates(self, max_update_count: int) -> tuple[list[Update], RunOutcome]:
        recorder = UpdateRecorder(self.row_count, max_update_count)
        operator = self._operator.with_data(self._operator.data)
        operator.observe_update = recorder.record_update
        settings = self._settings.replace(progress=False)
        return recorder.record_run(
            lambda observe: minimize_function(operator, self.initial_params, settings, None, observe)
        )

    def get_values(self, params: Array) -> Array:
        return params.reshape(-1)

    def compute_gradient(self, params: Array, row_indices: Array) -> Array:
        return self._operator.compute_gradient(params, self._operator.take_rows(row_indices)).reshape(-1)

    def describe_batch(self, params: Array, row_indices: Array) -> dict[str, Array]:
        return {"rows": row_indices.astype(int) + 1} if self._operator.data else {}

    def compute_objective(self, params: Array) -> float:
        return self._operator.compute_mean_loss(params)
