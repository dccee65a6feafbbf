"""Stochastic dual coordinate ascent (SDCA), for problems with many features and an L2 penalty.

For ``n`` rows of total weight ``n``, the primal objective is ``P(w) = sum_i loss_i(x_i w) / n + sum_j l2_j w_j^2 / 2``.
Each row keeps an affine minorant ``a_i z + b_i <= loss_i(z)``, whose slope ``a_i`` is its dual variable. Replacing each
loss by its minorant gives a quadratic with the minimizer and the minimum::

    w_j = -sum_i a_i x_ij / (n l2_j)
    D = sum_i b_i / n - sum_j l2_j w_j^2 / 2  <=  min P

**Update.** A step takes one row and a tangent ``(a, b)`` of its loss, and moves the minorant toward the tangent by the
fraction that maximizes ``D``. With the dual curvature ``q_i = sum_j x_ij^2 / (n l2_j)``::

    t = clip(((a - a_i) x_i w + b - b_i) / (q_i (a - a_i)^2), 0, 1)
    (a_i, b_i) += t (a - a_i, b - b_i)

Keeping ``b_i``, where the usual form evaluates ``-conjugate_i(a_i)``, means that a loss needs no convex conjugate.

The intercept is not penalized, so it gets a proximal term, whose center moves to the intercept after each epoch.

**Warm start.** The tangents at given parameters are minorants, and so is any multiple of them from 0 to 1. The solver
starts from the multiple with the greatest ``D``. Streamed rows keep their minorants in memory.

**Stopping.** The run has converged when ``P(w) - (D - e) <= tol * (D - e)``. Here ``e`` is 0 without an intercept, and
otherwise a conservative estimate of what moving the intercept could still gain.

References
----------
Shalev-Shwartz and Zhang (2013). Stochastic dual coordinate ascent methods for regularized loss minimization.
"""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from schuss.backends import reductions
from schuss.backends.block_operator import BlockOperator
from schuss.backends.cpu.loss_kernels import allocate_loss_buffers
from schuss.backends.queries import EvaluationPoint
from schuss.data.blocks import Array
from schuss.formulas.shuffling import generate_epoch_keys
from schuss.problem.problem import Evaluation, Problem
from schuss.solvers.base import MAX_CALL_SECONDS, CheckpointHook, EpochTotals, StepResult
from schuss.solvers.certified import MIN_CURVATURE_FRACTION
from schuss.solvers.convergence import DUALITY_GAP, build_certificate, compute_absolute_tolerance
from schuss.solvers.sdca.base import INTERCEPT_CURVATURE_FRACTION, SDCABase, StallCriterion, shuffle_kernel
from schuss.solvers.sdca.sdca_kernel import (
    DUAL_COEF,
    HEIGHT,
    SweepResult,
    Workspace,
    accumulate_transposed_kernel,
    l2_penalty_kernel,
    make_sweep_kernel,
)
from schuss.solvers.state import SolverState, TrainingState

MIXED_BLOCK_COUNT = 3
"""Sweeps of one block at a time hardly change how the blocks divide the dual variables along a frequent column. Once
a gap check has failed, streamed blocks are therefore shuffled together in groups of this size."""

STALL_WINDOW = 5
MAX_EPOCHS = 400
CALL_SECONDS_PER_PARAMETER = 1e-7
NO_PARAMS = np.zeros((0, 0))

MAX_GAP_CHECKS = 20
"""The solver also stalls after this many passes for the duality gap that did not end the run."""

MIN_GAP_RATIO = 0.05
"""The greatest reduction of the gap in one epoch that is assumed when deciding whether to check it."""

MAX_REVISITS = 10
"""The most sweeps in an epoch over only the rows whose dual variables changed."""

ROW_WORK = 20
"""The work of a step besides reading its row, in entries."""


class EpochProgress(NamedTuple):
    """The running objective of an epoch, the penalty at its end, and the rows that its first sweep changed."""

    objective: float
    penalty: float
    changed_count: int
    is_check_due: bool
    is_slow: bool


@dataclass
class SDCAState(SolverState):
    """The dual variables, and the primal coefficients that they determine."""

    tag = "sdca"
    format_1_keys: ClassVar[dict[str, str]] = {
        "lines": "minorants",
        "weights": "coef",
        "center": "intercept_center",
        "gaps": "gap_history",
        "checks": "check_count",
    }

    minorants: Array
    """Of shape (rows, outputs, 2): each minorant's `DUAL_COEF` and its `HEIGHT` at a score of 0."""
    coef: Array
    """The transposed parameters in stored coordinates, of shape (features + 1, outputs)."""
    intercept_center: list[float]
    """The center of the intercept's proximal term."""
    gap_history: list[float] = field(default_factory=list)
    """The mean of the rows' gaps before their updates, for the last few epochs."""
    check_count: int = 0


def estimate_dual_curvature(problem: Problem) -> float:
    """Return the mean of ``q_i``: how far a row's score moves for a unit change of its own dual variable."""
    (mean_squares,) = problem.sampled_statistics.map_chunks(lambda chunk: [chunk.variance + chunk.mean**2])
    return float(np.divide(mean_squares, problem.penalty.l2[:-1], out=mean_squares).sum()) / problem.total_weight


class SDCASolver(SDCABase):
    """See the module's docstring. It stalls if it would need over ``max_remaining_epochs`` more epochs."""

    name = "stochastic dual"

    def __init__(self, problem: Problem, tol: float | None, seed: int, max_remaining_epochs: int = 60) -> None:
        super().__init__(problem, tol, seed)
        transform = problem.transform
        self.stall_criterion = StallCriterion(STALL_WINDOW, max_remaining_epochs)
        self.loss = self.operator.get_loss_callback(problem.data_fit)
        self.row_work = (self.operator.row_entries + ROW_WORK) * problem.data_fit.output_count
        self.block_starts = np.cumsum([0, *self.executor.source.block_sizes])
        has_equal_scales = transform.scale.min() == transform.scale.max()
        is_uniform = has_equal_scales and problem.objective.penalty_factors is None and not transform.frozen.any()
        self.kernel = make_sweep_kernel(
            self.operator.layout, self.operator.is_sparse, problem.data_fit.output_count > 1, bool(is_uniform)
        )
        self.set_penalty(problem)

    def set_penalty(self, problem: Problem) -> None:
        """Prepare for a ``problem`` that differs only in ``alpha``."""
        self.problem = problem
        self.dual_curvature = estimate_dual_curvature(problem)
        self.partition_count = self._count_partitions()
        # A change `d` of a dual variable moves one partition's parameters by `-d * x * step_sizes`.
        self.step_sizes = np.empty(problem.shape[1])
        np.divide(self.partition_count / problem.total_weight, problem.penalty.l2[:-1], out=self.step_sizes[:-1])
        self.step_sizes[:-1][problem.transform.frozen] = 0.0
        self.intercept_step_size = INTERCEPT_CURVATURE_FRACTION * self.dual_curvature * problem.transform.fit_intercept
        self.step_sizes[-1] = self.intercept_step_size * self.partition_count

    def _count_partitions(self) -> int:
        """Return the number of threads for a sweep.

        With ``K`` partitions the epoch count grows like ``1 + K * condition``, so ``(K - 1) * condition`` must stay
        below 1. A sweep takes about ``work / K + K * parameter_count``, which gives the other limit.
        """
        if self.thread_count == 1 or not self.executor.is_resident:
            return 1
        condition = self.dual_curvature * self.problem.initial_model.curvature
        work_per_parameter = len(self.rows) * self.row_work / math.prod(self.problem.shape)
        max_count = min(self.thread_count, len(self.executor.chunks), math.ceil(math.sqrt(work_per_parameter)) + 1)
        return max((count for count in range(1, max_count + 1) if (count - 1) * condition < 1), default=1)

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook, /) -> StepResult:
        """Run epochs until one checks the gap or stalls, or they have amortized the copy of the coefficients."""
        dual = state.solver_state = state.get_solver_state(SDCAState) or self.initialize_state(state.params)
        state.params = NO_PARAMS  # frees the last copy
        deadline = time.perf_counter() + MAX_CALL_SECONDS + CALL_SECONDS_PER_PARAMETER * dual.coef.size
        losses: list[float] = []
        totals = []
        while True:
            progress = self._run_epoch(state, dual, state.epoch + len(losses), mixes_blocks=dual.check_count > 0)
            self.evaluation = None
            if progress.is_check_due:
                self._check_gap(state, dual, progress)
            losses.append(self.evaluation.objective if self.evaluation else progress.objective)
            totals.append(EpochTotals(state.step, state.rows_read, time.perf_counter()))
            is_stalled = bool(self.tol) and (progress.is_slow or dual.check_count > MAX_GAP_CHECKS)
            if progress.is_check_due or is_stalled or len(losses) == max_epoch_count or totals[-1].clock > deadline:
                break
            _move_intercept_center(dual)
        state.params = self.problem.transform.from_stored(dual.coef.T)
        _move_intercept_center(dual)
        return StepResult(losses, [1.0] * len(losses), totals, is_stalled)

    def approximate_minimizer(self, dual: SDCAState) -> bool:
        """Run epochs until the gap is probably within ``tol``, without a pass to check it. Return False on a stall."""
        counters = TrainingState(NO_PARAMS)
        for epoch in itertools.count():
            progress = self._run_epoch(counters, dual, epoch, mixes_blocks=True)
            _move_intercept_center(dual)
            if progress.is_check_due or progress.is_slow:
                break
        return progress.is_check_due

    def _run_epoch(self, state: TrainingState, dual: SDCAState, epoch: int, *, mixes_blocks: bool) -> EpochProgress:
        """Sweep the blocks in a random order, and add the running gap to the history."""
        problem = self.problem
        block_count = self.executor.block_count
        order = np.random.default_rng([self.seed, epoch]).permutation(block_count).tolist() if block_count > 1 else [0]
        groups = itertools.batched(
            self.executor.iterate_blocks(order), MIXED_BLOCK_COUNT if mixes_blocks else 1, strict=False
        )
        results = [self._sweep_blocks(state, dual, blocks, epoch) for blocks in groups]
        result = SweepResult._make(map(sum, zip(*results, strict=True)))
        if not math.isfinite(result.loss_sum):
            problem.check_rows()
        penalty = self._compute_penalty(dual)
        objective = result.loss_sum / problem.total_weight + penalty
        running_gap = result.gap_sum / problem.total_weight
        target_gap = compute_absolute_tolerance(problem, objective, self.tol or 0.0)
        is_check_due = _is_check_due(dual.gap_history, running_gap, target_gap)
        dual.gap_history = self.stall_criterion.append_gap(dual.gap_history, running_gap)
        is_slow = self.stall_criterion.is_met(dual.gap_history, target_gap)
        is_slow |= epoch >= MAX_EPOCHS or not math.isfinite(objective)
        return EpochProgress(objective, penalty, result.changed_count, is_check_due, is_slow)

    def _sweep_blocks(
        self, state: TrainingState, dual: SDCAState, blocks: Sequence[tuple[int, BlockOperator]], epoch: int
    ) -> SweepResult:
        """Sweep the rows of ``blocks``, which are indices and operators, in one random order."""
        indices, operators = zip(*blocks, strict=True)
        seed = int(generate_epoch_keys(self.seed, indices[0], epoch, 1)[0, 0])
        views = [self._get_minorants(dual, index) for index in indices]
        if len(blocks) == 1:
            self.select_block(operators[0])
            return self._run_sweeps(state, views[0], dual.coef, seed)
        self.select_concatenated_blocks(operators)
        minorants = np.concatenate(views)
        result = self._run_sweeps(state, minorants, dual.coef, seed)
        for view in views:
            view[:] = minorants[: len(view)]
            minorants = minorants[len(view) :]
        return result

    def _get_minorants(self, dual: SDCAState, block_index: int) -> Array:
        return dual.minorants[self.block_starts[block_index] : self.block_starts[block_index + 1]]

    def _compute_penalty(self, dual: SDCAState) -> float:
        return l2_penalty_kernel()(dual.coef, self.problem.penalty.l2)

    def _check_gap(self, state: TrainingState, dual: SDCAState, progress: EpochProgress) -> None:
        """Take a pass for the objective, and set the certificate in ``state``."""
        problem = self.problem
        # The sparse kernels take the transposed coefficients as they are.
        point = EvaluationPoint(problem.data_fit, dual.coef.T)
        mean_loss = self.executor.map_reduce(reductions.compute_loss, point) / problem.total_weight
        objective = mean_loss + progress.penalty
        self.evaluation = Evaluation(objective, mean_loss, np.zeros(0))
        lower_bound = self._compute_lower_bound(dual, progress)
        state.set_certificate(build_certificate(problem, objective, objective - lower_bound, DUALITY_GAP))
        state.rows_read += problem.row_count
        dual.check_count += 1

    def initialize_state(self, params: Array) -> SDCAState:
        """Return the minorants 0, which hold for every loss, or the best multiple of the tangents at ``params``."""
        output_count, parameter_count = self.problem.shape
        coef = np.zeros((parameter_count, output_count))
        dual = SDCAState(np.zeros((self.block_starts[-1], output_count, 2)), coef, params[:, -1].tolist())
        if not params[:, :-1].any():
            coef[-1] = params[:, -1]
            return dual
        stored_params = self.problem.transform.to_stored(params)
        if self.operator.is_sparse:
            stored_params = np.asfortranarray(stored_params)
        for block_index, operator in self.executor.iterate_blocks(range(self.executor.block_count)):
            self.select_block(operator)
            self._set_tangents(self._get_minorants(dual, block_index), coef, stored_params)
        coef *= -self.step_sizes[:, None] / self.partition_count
        coef[-1] = stored_params[:, -1]
        self.rescale_state(dual)
        return dual

    def _set_tangents(self, minorants: Array, sums: Array, stored_params: Array) -> None:
        """Set the block's ``minorants`` to the tangents at ``stored_params``, and add their gradient to ``sums``."""
        data_fit = self.problem.data_fit
        _, weight, offset, rows = self.operator.transform_targets(data_fit.target_transform)
        scores = self.operator.compute_scores(rows, stored_params)
        if offset is not None:
            scores += offset[rows, None]
        values, derivatives, _ = self.operator.compute_loss_terms(data_fit, rows, scores)
        minorants[rows, :, DUAL_COEF] = derivatives
        minorants[rows, :, HEIGHT] = values - derivatives * scores
        factors = derivatives if weight is None else derivatives * weight[rows, None]
        accumulate_transposed_kernel(self.operator.layout)(self.operator.X, rows, factors, sums)

    def rescale_state(self, dual: SDCAState, coef_factor: float = 1.0) -> None:
        """Restart ``dual`` at the multiple of its minorants, from 0 to 1, that has the greatest dual objective.

        ``coef_factor`` first multiplies the coefficients: it is the old ``alpha`` over the new one.
        """
        intercept = dual.coef[-1].copy()
        height, gradient = self._average_minorants(dual)
        penalty = self._compute_penalty(dual) * coef_factor**2
        fraction = min((height + gradient @ intercept) / (2 * penalty), 1.0) if penalty > 0 else 0.0
        fraction = fraction if fraction > 0 else 0.0  # also for NaN
        if fraction:
            dual.minorants *= fraction
            dual.coef *= fraction * coef_factor
        else:
            dual.minorants.fill(0.0)
            dual.coef.fill(0.0)
            gradient.fill(0.0)
            intercept = self.problem.initial_model.intercept
        dual.coef[-1] = intercept
        center = intercept + gradient * (fraction * self.intercept_step_size * self.problem.total_weight)
        dual.intercept_center = center.tolist()
        dual.gap_history = []

    def _average_minorants(self, dual: SDCAState) -> tuple[float, Array]:
        """Return the weighted means of the minorants where only the offset is in the score, and of their slopes."""
        sums = np.zeros(dual.minorants.shape[1:])
        offset_sum = 0.0
        for block_index in range(self.executor.block_count):
            operator = self.executor.get_operator(block_index)
            _, weight, offset, _ = operator.transform_targets(self.problem.data_fit.target_transform)
            minorants = self._get_minorants(dual, block_index)
            weight = np.ones(len(minorants)) if weight is None else weight
            sums += (weight @ minorants.reshape(len(minorants), -1)).reshape(sums.shape)
            if offset is not None:
                offset_sum += float(((weight * offset) @ minorants[..., DUAL_COEF]).sum())
        total_weight = self.problem.total_weight
        return (float(sums[:, HEIGHT].sum()) + offset_sum) / total_weight, sums[:, DUAL_COEF] / total_weight

    def _run_sweeps(self, state: TrainingState, minorants: Array, coef: Array, seed: int) -> SweepResult:
        """Sweep the current block in a random order, and return the result of that sweep.

        Where a loss is linear, most dual variables soon stop changing. The other rows get further sweeps, with at most
        as many steps in total as the first.
        """
        result, changed_rows = self._sweep_rows(state, minorants, coef, self.rows.copy(), seed)
        step_budget = len(self.rows)
        for revisit in range(1, MAX_REVISITS + 1):
            step_budget -= len(changed_rows)
            if not 0 < len(changed_rows) <= step_budget:
                break
            _, changed_rows = self._sweep_rows(state, minorants, coef, changed_rows, seed + revisit)
        return result

    def _sweep_rows(
        self, state: TrainingState, minorants: Array, coef: Array, rows: Array, seed: int
    ) -> tuple[SweepResult, Array]:
        """Shuffle ``rows`` in place and take a step on each. Also return the rows whose dual variables changed."""
        data_fit = self.problem.data_fit
        if not len(rows):
            return SweepResult(0.0, 0.0, 0), rows

        def sweep_partition(order: Array, partition_coef: Array) -> tuple[SweepResult, Array]:
            workspace = Workspace(
                np.zeros(data_fit.output_count), np.zeros(data_fit.output_count), np.empty_like(order)
            )
            fields = self.kernel(
                self.operator.X,
                self.targets,
                self.loss,
                data_fit.is_multinomial,
                order,
                minorants,
                partition_coef,
                self.step_sizes,
                allocate_loss_buffers(2, data_fit.output_count),
                workspace,
            )
            result = SweepResult(*fields)
            return result, workspace.changed_rows[: result.changed_count]

        shuffle_kernel()(rows, self.operator.row_entries, seed)
        _, outcomes = self.sweep_partitions(sweep_partition, rows, self.row_work, self.partition_count, [coef])
        state.step += len(rows)
        state.rows_read += len(rows)
        results, changed_rows = zip(*outcomes, strict=True)
        return SweepResult._make(map(sum, zip(*results, strict=True))), np.concatenate(changed_rows)

    def _compute_lower_bound(self, dual: SDCAState, progress: EpochProgress) -> float:
        """Return the dual objective at the current intercept, minus twice what moving the intercept could gain."""
        problem = self.problem
        height, gradient = self._average_minorants(dual)
        dual_objective = height - progress.penalty
        if not problem.transform.fit_intercept:
            return dual_objective
        # The mean dual variable is the gradient in the intercept. The coefficients can offset a change of the intercept
        # only by increasing the penalty, which together with the loss's curvature bounds the curvature from below.
        min_loss_curvature = problem.initial_model.curvature * MIN_CURVATURE_FRACTION
        inverse_curvature = self.dual_curvature * problem.total_weight + 1 / min_loss_curvature
        possible_gain = float(gradient @ gradient) * inverse_curvature
        if float(np.abs(gradient).max()) * problem.row_count > progress.changed_count / 2:
            # Too few rows have curvature to cancel this gradient, so the objective may be linear in the intercept
            # over the whole range of the margins or residuals.
            possible_gain += float(np.abs(gradient).sum()) * 2 * max(problem.initial_model.loss, 1.0)
        return dual_objective + float(gradient @ dual.coef[-1]) - possible_gain


def _move_intercept_center(dual: SDCAState) -> None:
    """Move the proximal center to the intercept, which moves the intercept that the dual variables determine too."""
    change = dual.coef[-1] - dual.intercept_center
    dual.intercept_center = dual.coef[-1].tolist()
    dual.coef[-1] += change


def _is_check_due(gap_history: list[float], running_gap: float, target_gap: float) -> bool:
    """Return whether the gap may be within ``target_gap`` by now, since ``running_gap`` is that of mid-epoch."""
    if not gap_history:
        return False
    ratio = min(max(running_gap / (gap_history[-1] or 1.0), MIN_GAP_RATIO), 1.0)
    return running_gap * ratio <= target_gap
