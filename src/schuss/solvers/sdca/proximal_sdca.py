"""Proximal-point SDCA, for a piecewise linear loss with an L2 or elastic-net penalty.

With ``r_i`` a row's score minus the center of its `KinkedLoss.valley`, the loss is the maximum of
``a_i r_i - radius |a_i|`` over dual variables ``left <= a_i <= right``. Dual coordinate ascent alone is slow under a
weak penalty, where one row's step moves every score far. So the features are centered, and the objective gets the
term ``sum_j rho_j (w_j - c_j)^2 / 2``, whose center ``c`` moves to ``w`` after each sweep: the proximal point method.
That term also determines the intercept, which has no penalty.

**Update.** The dual variables determine the parameters, and a step maximizes the dual exactly in one of them::

    w_j = soft_threshold(rho_j c_j - sum_i a_i x_ij, l1_j) / (l2_j + rho_j)
    q_i = sum_j x_ij^2 / (l2_j + rho_j)
    a_i = clip(soft_threshold(r_i + q_i a_i, radius) / q_i, left, right)

The L1 term is linearized between two moves of ``c``. An epoch sweeps each output's rows in the order of `active_set`.

**Stopping.** After each epoch, one pass computes the primal objective ``P`` and the dual objective ``D`` of the problem
without the proximal term. The run has converged when ``min P - max D <= tol * max D``, over all epochs so far.

In this module the objective is a sum over the rows, not a mean, so ``l1`` and ``l2`` include the total weight.

References
----------
Hsieh, Chang, Lin, Keerthi and Sundararajan (2008). A dual coordinate descent method for large-scale linear SVM.
Rockafellar (1976). Monotone operators and the proximal point algorithm.
"""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from schuss.backends.cpu.operator import CpuOperator
from schuss.data.blocks import Array
from schuss.formulas.losses import KinkedLoss
from schuss.formulas.shuffling import generate_epoch_keys
from schuss.parallel import parallel_map
from schuss.problem.problem import Evaluation, Problem
from schuss.solvers.base import CheckpointHook, StepResult
from schuss.solvers.config import AUTO_TOL
from schuss.solvers.convergence import DUALITY_GAP, build_certificate, compute_absolute_tolerance
from schuss.solvers.sdca import proximal_kernels
from schuss.solvers.sdca.active_set import run_sweeps
from schuss.solvers.sdca.base import SDCABase, StallCriterion
from schuss.solvers.sdca.proximal_kernels import OutputLoss
from schuss.solvers.sdca.proximal_term import ProximalTerm
from schuss.solvers.state import SolverState, TrainingState

TOL_FRACTION = 0.75
MIN_GAP_RATIO = 0.02
MAX_GAP_RATIO = 0.3
"""An epoch aims for a gap of `TOL_FRACTION` times ``tol``, but between these two multiples of the previous gap."""

MIN_TOL = 1e-12
"""What an epoch aims for if there is no ``tol``."""

MAX_CHEAP_NEWTON_PARAMETERS = 400
CHEAP_NEWTON_STALL_CRITERION = StallCriterion(window=3, max_epochs=15)
STALL_CRITERION = StallCriterion(window=8, max_epochs=400)
"""With few parameters the fallback's Hessian is cheap, so this solver gives up sooner."""


@dataclass
class ProximalSDCAState(SolverState):
    """The first axis of each array is the output."""

    tag = "proximal_sdca"
    format_1_keys: ClassVar[dict[str, str]] = {
        "slopes": "dual_coef",
        "distances": "distances",
        "anchors": "prox_centers",
        "gradients": "gradients",
        "losses": "loss_sums",
        "gaps": "gap_by_output",
        "scales": "score_scales",
        "noises": "typical_distances",
        "value": "best_objective",
        "loss": "best_loss",
        "bound": "best_lower_bound",
        "numbers.gaps": "gap_history",
    }

    dual_coef: Array
    distances: Array
    """Each score's distance from a non-smooth point of the loss, or 0 if its dual variable is not optimal."""
    prox_centers: Array
    """The latest parameters, in the coordinates of `ProximalTerm.transform`."""
    gradients: Array
    """The sum of ``a_i x_i``."""
    loss_sums: Array
    gap_by_output: Array
    score_scales: Array
    """A typical residual divided by a typical dual variable."""
    typical_distances: Array
    """The mean distance of the rows that were last changed."""
    best_objective: float
    best_loss: float
    best_lower_bound: float = 0.0
    gap_history: list[float] = field(default_factory=list)


class ProximalSDCASolver(SDCABase):
    """See the module's docstring."""

    name = "stochastic primal-dual"

    def __init__(self, problem: Problem, tol: float | None, seed: int) -> None:
        super().__init__(problem, tol, seed)
        loss = problem.loss
        assert isinstance(loss, KinkedLoss)
        self.output_count = problem.data_fit.output_count
        self.valleys = np.array([loss.valley(target * loss.is_classification) for target in (-1.0, 1.0)], float)
        _, radius, left_derivative, right_derivative = self.valleys[0]
        self.dual_range = right_derivative - left_derivative
        if loss.is_classification:
            self.positive_classes = np.arange(self.output_count) if self.output_count > 1 else np.array([1])
            self.initial_distance = 1.0
        else:
            self.positive_classes = np.array([proximal_kernels.REGRESSION])
            self.initial_distance = 2 * problem.initial_model.loss / self.dual_range + radius
        self.prox_term = ProximalTerm(problem, self.initial_distance / self.dual_range)
        is_newton_cheap = math.prod(problem.shape) <= MAX_CHEAP_NEWTON_PARAMETERS
        self.stall_criterion = CHEAP_NEWTON_STALL_CRITERION if is_newton_cheap else STALL_CRITERION

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook, /) -> StepResult:
        problem = self.problem
        previous = state.get_solver_state(ProximalSDCAState)
        dual = state.solver_state = previous or self._initialize_state(state.params)

        tolerance = compute_absolute_tolerance(problem, dual.best_objective, self.tol or MIN_TOL)
        output_tolerance = TOL_FRACTION * tolerance * problem.total_weight / self.output_count
        outputs = ((dual.gap_by_output > output_tolerance) | (previous is None)).nonzero()[0]
        step_count = self._sweep_outputs(dual, outputs, output_tolerance, state.epoch)
        self._compute_duality_gap(dual, outputs)
        state.step += step_count
        state.rows_read += step_count // self.output_count + problem.row_count

        is_finite = self._update_bounds(state, dual)
        if not is_finite:
            problem.check_rows()
        gap = dual.best_objective - dual.best_lower_bound
        self.evaluation = Evaluation(dual.best_objective, dual.best_loss, np.zeros(0))
        state.set_certificate(build_certificate(problem, dual.best_objective, gap, DUALITY_GAP))

        dual.gap_history = self.stall_criterion.append_gap(dual.gap_history, gap)
        target_gap = compute_absolute_tolerance(problem, dual.best_objective, self.tol or AUTO_TOL)
        is_stalled = not is_finite or self.stall_criterion.is_met(dual.gap_history, target_gap)
        return StepResult([dual.best_objective], [1.0], is_stalled=is_stalled)

    def _initialize_state(self, params: Array) -> ProximalSDCAState:
        """Return dual variables of 0, with ``params`` as the proximal center."""
        null_loss = self.problem.initial_model.loss
        output_count = self.output_count
        dual_shape = output_count, self.operator.block.row_count
        return ProximalSDCAState(
            dual_coef=np.zeros(dual_shape),
            distances=np.zeros(dual_shape, np.float32),
            prox_centers=params.copy(),
            gradients=np.zeros(params.shape),
            loss_sums=np.zeros(output_count),
            gap_by_output=np.full(output_count, null_loss * self.problem.total_weight / output_count / 2),
            score_scales=np.full(output_count, self.initial_distance / self.dual_range),
            typical_distances=np.full(output_count, self.initial_distance),
            best_objective=null_loss,
            best_loss=null_loss,
        )

    def _sweep_outputs(self, dual: ProximalSDCAState, outputs: Array, tolerance: float, epoch: int) -> int:
        """Sweep each of ``outputs`` on an equal number of the threads. Return the number of steps."""
        threads_per_output = max(1, self.thread_count // max(len(outputs), 1))

        def sweep_output(k: int) -> int:
            loss = OutputLoss(self.targets, self.valleys, int(self.positive_classes[k]), dual.dual_coef[k])
            subproblem = self.prox_term.build_subproblem(dual.prox_centers[k], dual.gradients[k], dual.score_scales[k])
            previous_gap = dual.gap_by_output[k]
            progress = run_sweeps(
                self,
                loss,
                subproblem,
                dual.distances[k],
                float(dual.typical_distances[k]),
                target_gap=min(max(tolerance, MIN_GAP_RATIO * previous_gap), MAX_GAP_RATIO * previous_gap),
                seed=int(generate_epoch_keys(self.seed, k, epoch, 1)[0, 0]),
                thread_count=threads_per_output,
            )
            dual.prox_centers[k] = subproblem.prox_center
            dual.typical_distances[k] = progress.typical_distance
            return progress.step_count

        return sum(parallel_map(sweep_output, outputs.tolist(), self.thread_count, self.executor.submit))

    def _compute_duality_gap(self, dual: ProximalSDCAState, outputs: Array) -> None:
        """Make one pass, and store the gradients, losses, gaps, distances and scales of ``outputs`` in ``dual``.

        An output's duality gap is the sum of the Fenchel-Young gaps of its losses and of the penalty. The dual
        variables sum to 0, so the intercept adds nothing.
        """
        params = dual.prox_centers[outputs]
        stored_params = self.prox_term.transform.to_stored(params)
        gradient, sums = self.executor.map_reduce(self._sum_gap_terms, dual, outputs, stored_params)
        gradient = self.prox_term.transform.gradient_from_stored(gradient)
        loss_sums, loss_gap, residual_sums, dual_abs_sums, dual_square_sums = sums.T
        dual.gradients[outputs] = gradient
        dual.loss_sums[outputs] = loss_sums
        dual.gap_by_output[outputs] = self.prox_term.add_penalty_gap(loss_gap, params, gradient)
        typical_dual_coef = np.where(dual_square_sums > 0, dual_square_sums / dual_abs_sums, self.dual_range)
        dual.score_scales[outputs] = residual_sums / (self.problem.total_weight * self.dual_range) / typical_dual_coef

    def _sum_gap_terms(
        self, operator: CpuOperator, dual: ProximalSDCAState, outputs: Array, stored_params: Array
    ) -> tuple[Array, Array]:
        """Return the ``gradient`` and ``sums`` of `gap_kernel` on one chunk, and store its rows' distances."""
        target_transform = self.problem.data_fit.target_transform
        gradient = np.zeros(stored_params.shape)
        sums = np.zeros((len(outputs), proximal_kernels.GAP_SUM_COUNT))
        proximal_kernels.gap_kernel(operator.layout)(
            operator.X,
            operator.get_target_vectors(target_transform),
            operator.transform_targets(target_transform).rows,
            operator.first_row,
            self.valleys,
            self.positive_classes,
            outputs,
            stored_params,
            dual.dual_coef,
            dual.distances,
            gradient,
            sums,
        )
        return gradient, sums

    def _update_bounds(self, state: TrainingState, dual: ProximalSDCAState) -> bool:
        """Keep the best primal and dual values so far, since neither is monotonic. Return whether both are finite."""
        problem = self.problem
        params = self.prox_term.transform.convert_to(problem.transform, dual.prox_centers)
        mean_loss = float(dual.loss_sums.sum()) / problem.total_weight
        gap = float(dual.gap_by_output.sum()) / problem.total_weight
        objective = mean_loss + problem.penalty.compute_value(params)
        if objective < dual.best_objective:
            state.params = params
            dual.best_objective = objective
            dual.best_loss = mean_loss
        if objective <= 2 * dual.best_objective:  # for a larger objective, the difference is mostly rounding error
            dual.best_lower_bound = max(dual.best_lower_bound, objective - gap)
        return math.isfinite(objective + gap)
