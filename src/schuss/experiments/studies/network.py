"""Runs of multilayer perceptrons on one set of rows."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import DivergenceError
from schuss.experiments.in_memory import compute_network_scores
from schuss.experiments.studies.accuracy import build_accuracy_problem, compute_accuracy
from schuss.experiments.studies.base import Run, describe_objective, make_initial_record
from schuss.network.construction import NetworkSetup
from schuss.network.defaults import is_automatic
from schuss.network.fit import run_network
from schuss.network.problem import NetworkProblem
from schuss.options import Settings
from schuss.problem.problem import Problem
from schuss.solvers.config import FIRST_ORDER_MAX_EPOCHS
from schuss.solvers.state import EpochRecord, History


class NetworkStudy:
    """A `Study` of networks, which have no certified minimum. Runs with one seed and size start from the same weights.

    ``prepare_run`` returns the setup for a run's settings, and ``base`` is the problem that all setups are built on.
    """

    minimum = None

    def __init__(
        self, base: Problem, validation_base: Problem | None, prepare_run: Callable[[Settings], NetworkSetup]
    ) -> None:
        self.row_count = base.row_count
        self._base = base
        self._validation_base = validation_base
        self._accuracy_problem = build_accuracy_problem(validation_base)
        self._prepare_run = prepare_run
        self._layer_sizes: set[tuple[int, ...]] = set()
        self._loaded_kernels: set[object] = set()

    def describe_loss(self) -> str:
        text = f"{describe_objective(self._base)}, without dropout or weight decay."
        if len(self._layer_sizes) == 1:
            text += f" The network is {'-'.join(map(str, *self._layer_sizes))}."
        return text

    def run_optimizer(self, settings: Settings) -> Run:
        if not is_automatic(settings):
            # As for a linear model, a named optimizer then stops early only with a `patience`.
            settings = settings.replace(epochs=settings.epochs or FIRST_ORDER_MAX_EPOCHS)
        setup = self._prepare_run(settings)
        problem = setup.problem
        self._layer_sizes.add(problem.config.architecture.layer_sizes)
        compute_scores = functools.partial(compute_network_scores, problem.config)
        records: list[tuple[float, ...]] = []
        accuracies: list[float] = []

        def record_epoch(record: EpochRecord, params: Array) -> None:
            records.append(record)
            if self._accuracy_problem is not None:
                accuracies.append(compute_accuracy(self._accuracy_problem, compute_scores, params))

        record_epoch(self._evaluate_initial_params(problem, setup.state.params), setup.state.params)
        self._load_kernels(settings, setup)
        fit = None
        with contextlib.suppress(DivergenceError):
            fit = run_network(setup, settings, self._validation_base, observe=record_epoch)
        history = History(records).to_columns()
        if accuracies:
            history["validation_accuracy"] = np.array(accuracies)
        if fit is None:
            return Run(history, None)
        return Run(history, fit.stop_reason, fit.config.schedule, returns_best_epoch=fit.state.is_best_epoch_restored)

    def compute_surface(self, runs: Sequence[Run]) -> None:
        return None

    def _load_kernels(self, settings: Settings, setup: NetworkSetup) -> None:
        """Run one epoch for each kind of optimizer, so that a run's seconds exclude compiling its update."""
        key = type(setup.config.optimizer), settings.dtype, bool(settings.average)
        if key in self._loaded_kernels:
            return
        self._loaded_kernels.add(key)
        with contextlib.suppress(DivergenceError):
            warmup_settings = settings.replace(epochs=1, patience=None, monitor="running", progress=False)
            run_network(setup._replace(state=setup.state.copy()), warmup_settings)

    def _evaluate_initial_params(self, problem: NetworkProblem, params: Array) -> EpochRecord:
        """Return the record of epoch 0."""
        evaluation = problem.compute_value_and_gradient(params)
        validation_loss = math.nan
        if self._validation_base is not None:
            validation_loss = NetworkProblem(self._validation_base, problem.config).compute_mean_loss(params)
        gradient_norm = problem.compute_gradient_norm(params, evaluation)
        return make_initial_record(evaluation.objective, gradient_norm, validation_loss)
