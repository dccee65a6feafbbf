"""Every rule that selects a solver, and the construction of the selected one.

``optimizer="auto"`` runs the first of these whose rule holds. The others fall back to the last if they stall.

1. Proximal-point SDCA, for a non-smooth loss with some L2 penalty.
2. Exact Newton, for a smooth loss and few parameters.
3. Coordinate descent, for an L1 term on many parameters.
4. SDCA, L-BFGS or row-space Newton, for a pure L2 penalty on many parameters, if `schuss.solvers.costs` predicts that
   one of them costs the least.
5. Subsampled Newton, for any problem on any executor.

A named ``optimizer`` runs in a solver of `schuss.solvers.first_order`. All but the Newton solvers are imported when
they are selected, which shortens a command's start-up.
"""

import contextlib
import enum
import math

import numpy as np

from schuss.backends.selection import is_in_host_memory, is_on_local_cpu
from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option
from schuss.formulas.losses import KinkedLoss
from schuss.options import Settings
from schuss.problem.problem import Problem
from schuss.solvers import costs
from schuss.solvers.base import Solver
from schuss.solvers.column_merging import build_on_merged_columns
from schuss.solvers.config import AUTO_TOL, SolverConfig
from schuss.solvers.fallback import FallbackSolver
from schuss.solvers.newton.hessian import HessianFailure
from schuss.solvers.newton.incremental_hessian import IncrementalHessian, estimate_hessian_cost
from schuss.solvers.newton.solver import approximate_minimizer, build_exact_newton, build_subsampled_newton
from schuss.solvers.newton.subsampled_hessian import SubsampledHessian

PROXIMAL_SDCA_MIN_SIZE = 5000
"""Up to this many rows times parameters, subsampled Newton is about as fast, and does not depend on the seed."""

PROXIMAL_SDCA_MAX_L1_RATIO = 0.9
"""The dual bound needs an L2 part in the penalty."""

NEWTON_MIN_ROWS_PER_VARIABLE = 50
"""With this many rows for each parameter, a small subsample estimates the Hessian, and Newton's method is fastest."""

NEWTON_MIN_DENSE_PRODUCTS = 2e7
"""Dense rows with so many products in a pass gain more from Newton's sampling than L-BFGS does from cheap steps."""

SDCA_MIN_COLUMNS_PER_ROW = 3
"""So many sparse columns select SDCA without the pass that would measure them."""

SDCA_DENSE_EPOCH_FACTOR = 4
SDCA_DENSE_EXTRA_EPOCHS = 60
"""Dense columns are usually correlated, which slows SDCA by about this much, or twice that for a softmax."""

SDCA_MIN_REMAINING_EPOCHS = 40
SDCA_MAX_REMAINING_EPOCHS = 400
"""SDCA stalls once finishing would cost more than the fallback's whole run, within these limits."""

SDCA_WIDE_EPOCHS_PER_OUTPUT = 100
"""That cost if the columns outnumber the rows, where the fallback's vectors grow with the outputs."""

LBFGS_PARAMETER_COPIES = 16
WORKSPACE_FRACTION = 0.5
"""The fraction of the memory budget for a solver's own arrays."""

EXACT_NEWTON_MAX_VARIABLES = 400
"""The largest order of a Hessian. A multinomial loss couples all its classes in one."""

# The cost model of exact against subsampled Newton. Costs are in float64 multiplications.
SUBSAMPLED_NEWTON_OVERHEAD = 5e8
"""What subsampled Newton spends on any problem before subsampling saves time."""

SUBSAMPLED_NEWTON_EXTRA_PASSES = 2.5
PASS_COST_PER_ROW = 200
PASS_COST_PER_DENSE_ENTRY = 8
PASS_COST_PER_SPARSE_ENTRY = 25

HESSIANS_PER_OUTPUT = 2
"""The Gram matrices that exact Newton computes for each output over a whole run. Least squares needs only one."""

MULTINOMIAL_HESSIAN_DIVISOR = 2.5
"""For ``k`` classes it computes ``k^2 (k - 1)`` over this: one for each pair, updated more often for larger ``k``."""


class Method(enum.Enum):
    """The automatic solvers."""

    PROXIMAL_SDCA = enum.auto()
    EXACT_NEWTON = enum.auto()
    COORDINATE_DESCENT = enum.auto()
    SDCA = enum.auto()
    LBFGS = enum.auto()
    ROW_SPACE_NEWTON = enum.auto()
    SUBSAMPLED_NEWTON = enum.auto()


def select_solver(problem: Problem, tol: float | None, seed: int, *, cold: bool) -> Solver:
    """Return the solver for ``optimizer="auto"``. A ``cold`` start is from the null model."""
    method = choose_method(problem, tol, cold=cold)

    def build_with_fallback(problem: Problem) -> Solver:
        solver = build_solver(method, problem, tol, seed, cold=cold)
        return solver if method is Method.SUBSAMPLED_NEWTON else FallbackSolver(solver, lambda: build_fallback(problem))

    def build_fallback(problem: Problem) -> Solver:
        return build_on_merged_columns(problem, lambda merged: build_subsampled_newton(merged, tol, seed, cold=False))

    # These spend most of a step on vectors of parameters. SDCA reads only the parameters of each row's columns.
    if method in (Method.LBFGS, Method.SUBSAMPLED_NEWTON):
        return build_on_merged_columns(problem, build_with_fallback)
    return build_with_fallback(problem)


def build_solver(method: Method, problem: Problem, tol: float | None, seed: int, *, cold: bool) -> Solver:
    """Return the solver of ``method``, without its fallback."""
    match method, tol:
        case Method.PROXIMAL_SDCA, _:
            from schuss.solvers.sdca.proximal_sdca import ProximalSDCASolver

            return ProximalSDCASolver(problem, tol, seed)
        case Method.SDCA, _:
            from schuss.solvers.sdca.sdca import SDCASolver

            return SDCASolver(problem, tol, seed, _count_affordable_sdca_epochs(problem))
        case Method.EXACT_NEWTON, float(tol):
            return build_exact_newton(problem, tol, seed, cold=cold)
        case Method.COORDINATE_DESCENT, float(tol):
            from schuss.solvers.coordinate.solver import CoordinateSolver

            return CoordinateSolver(problem, tol, seed)
        case Method.LBFGS, float(tol):
            from schuss.solvers.lbfgs.solver import LbfgsSolver

            return LbfgsSolver(problem, tol)
        case Method.ROW_SPACE_NEWTON, float(tol):
            from schuss.solvers.row_space import RowSpaceSolver

            return RowSpaceSolver(problem, tol)
    return build_subsampled_newton(problem, tol, seed, cold=cold)


@np.errstate(all="ignore")
def approximate_solution(problem: Problem, params: Array, tol: float, seed: int) -> Array:
    """Return `approximate_minimizer` from ``params``, by exact Newton if that applies, or else by subsampled Newton."""
    if should_use_exact_newton(problem, tol):
        with contextlib.suppress(HessianFailure):
            return approximate_minimizer(IncrementalHessian(problem, tol, seed), problem, params, tol)
    return approximate_minimizer(SubsampledHessian(problem, seed, cold=False), problem, params, tol)


def choose_method(problem: Problem, tol: float | None, *, cold: bool) -> Method:
    """Return the first method in the module's docstring whose rule holds."""
    if cold and should_use_proximal_sdca(problem):
        return Method.PROXIMAL_SDCA
    if tol is not None and should_use_exact_newton(problem, tol):
        return Method.EXACT_NEWTON
    variable_count = math.prod(problem.shape)
    requires_newton = (
        variable_count <= EXACT_NEWTON_MAX_VARIABLES
        or problem.row_count >= NEWTON_MIN_ROWS_PER_VARIABLE * variable_count
        or not (_has_duality_gap(problem) and is_on_local_cpu(problem.executor))
    )
    if requires_newton:
        return Method.SUBSAMPLED_NEWTON
    if problem.objective.l1_ratio:
        return Method.COORDINATE_DESCENT if tol and _supports_coordinate_descent(problem) else Method.SUBSAMPLED_NEWTON
    is_very_wide = problem.targets.is_sparse and problem.shape[1] >= SDCA_MIN_COLUMNS_PER_ROW * problem.row_count
    if is_very_wide and _supports_sdca(problem):
        return Method.SDCA
    predicted_costs = predict_costs(problem, tol)
    return min(predicted_costs, key=predicted_costs.__getitem__)


def predict_costs(problem: Problem, tol: float | None) -> dict[Method, float]:
    """Return the cost of each method that supports ``problem``, which has an L2 penalty on every coefficient."""
    conditioning = costs.measure_conditioning(problem)
    is_sparse = problem.targets.is_sparse
    predicted_costs = {Method.SUBSAMPLED_NEWTON: costs.estimate_newton_cost(problem, conditioning)}
    if _supports_sdca(problem):
        epoch_count = costs.estimate_sdca_epochs(conditioning, tol or AUTO_TOL)
        if not is_sparse:
            epoch_count = SDCA_DENSE_EPOCH_FACTOR * epoch_count + SDCA_DENSE_EXTRA_EPOCHS
            epoch_count *= 1 + problem.data_fit.is_multinomial
        predicted_costs[Method.SDCA] = epoch_count * costs.estimate_sdca_epoch_cost(problem)
    if not (tol and _has_curvature(problem) and _has_random_access(problem)):
        return predicted_costs
    variable_count = math.prod(problem.shape)
    is_large = not is_sparse and problem.row_count * variable_count >= NEWTON_MIN_DENSE_PRODUCTS
    is_wide = not is_sparse and problem.row_count < problem.shape[1]
    if not is_large and _fits_in_workspace(problem, 8 * LBFGS_PARAMETER_COPIES * variable_count):
        pass_count = (costs.estimate_wide_lbfgs_passes if is_wide else costs.estimate_lbfgs_passes)(conditioning, tol)
        predicted_costs[Method.LBFGS] = pass_count * costs.estimate_pass_cost(problem)
    if is_wide and problem.shape[0] == 1 and _fits_in_workspace(problem, 3 * 8 * problem.row_count**2):
        predicted_costs[Method.ROW_SPACE_NEWTON] = costs.estimate_row_space_cost(problem)
    return predicted_costs


def _count_affordable_sdca_epochs(problem: Problem) -> int:
    """Return the number of further epochs beyond which SDCA should switch to subsampled Newton."""
    if problem.row_count < problem.shape[1]:
        return min(SDCA_WIDE_EPOCHS_PER_OUTPUT * problem.shape[0], SDCA_MAX_REMAINING_EPOCHS)
    newton_cost = costs.estimate_newton_cost(problem, costs.measure_conditioning(problem))
    epoch_count = newton_cost / costs.estimate_sdca_epoch_cost(problem)
    return (
        int(min(epoch_count, SDCA_MAX_REMAINING_EPOCHS))
        if epoch_count > SDCA_MIN_REMAINING_EPOCHS
        else SDCA_MIN_REMAINING_EPOCHS
    )


def should_use_proximal_sdca(problem: Problem) -> bool:
    """Return whether proximal-point SDCA supports ``problem``, and is likely to be the fastest."""
    loss = problem.loss
    return (
        isinstance(loss, KinkedLoss)
        and loss.valley(1.0) is not None
        and _has_duality_gap(problem)
        and _has_random_access(problem)
        and problem.row_count * problem.shape[1] > PROXIMAL_SDCA_MIN_SIZE
        and problem.objective.l1_ratio <= PROXIMAL_SDCA_MAX_L1_RATIO
    )


def should_use_exact_newton(problem: Problem, tol: float) -> bool:
    """Return whether exact Newton supports ``problem``, and its Hessians cost less than the passes that they save."""
    output_count, parameter_count = problem.shape
    is_multinomial = problem.data_fit.is_multinomial
    variable_count = parameter_count * output_count if is_multinomial else parameter_count
    if isinstance(problem.loss, KinkedLoss) or variable_count > EXACT_NEWTON_MAX_VARIABLES:
        return False
    if not is_in_host_memory(problem.executor):
        return False

    hessian_count: float
    if is_multinomial:
        hessian_count = output_count**2 * (output_count - 1) / MULTINOMIAL_HESSIAN_DIVISOR
    else:
        hessian_count = 1 if problem.is_least_squares else HESSIANS_PER_OUTPUT * output_count
    entry_cost = PASS_COST_PER_SPARSE_ENTRY if problem.targets.is_sparse else PASS_COST_PER_DENSE_ENTRY
    pass_cost = entry_cost * problem.feature_statistics.summary.entry_count / problem.row_count + PASS_COST_PER_ROW
    added_cost = hessian_count * estimate_hessian_cost(problem, tol)
    saved_cost = SUBSAMPLED_NEWTON_EXTRA_PASSES * output_count * pass_cost
    return problem.row_count * (added_cost - saved_cost) <= SUBSAMPLED_NEWTON_OVERHEAD


def _has_duality_gap(problem: Problem) -> bool:
    """Return whether every coefficient is penalized and none is bounded."""
    return problem.objective.penalizes_all_features and not problem.penalty.has_bounds


def _has_random_access(problem: Problem) -> bool:
    """Return whether the rows are one block in host memory."""
    return is_in_host_memory(problem.executor) and problem.executor.block_count == 1


def _has_curvature(problem: Problem) -> bool:
    """Return whether the loss is smooth, and its curvature at the null model is typical of that at the minimum."""
    is_piecewise_linear = isinstance(problem.loss, KinkedLoss) or problem.loss.has_linear_tails
    return not is_piecewise_linear and 0 < problem.initial_model.curvature < math.inf


def _fits_in_workspace(problem: Problem, byte_count: float) -> bool:
    """Return whether a solver's own arrays may take ``byte_count``."""
    assert is_on_local_cpu(problem.executor)
    return byte_count <= WORKSPACE_FRACTION * (problem.executor.memory_budget or math.inf)


def _supports_sdca(problem: Problem) -> bool:
    """Return whether SDCA takes the loss, and the two numbers that it keeps for each row and output fit in memory."""
    takes_loss = problem.loss.link not in ("log", "proportion")
    return takes_loss and _fits_in_workspace(problem, 2 * 8 * problem.row_count * problem.shape[0])


def _supports_coordinate_descent(problem: Problem) -> bool:
    """Return whether coordinate descent takes the loss, and its transposed copy of the rows fits in memory."""
    if not (_has_curvature(problem) and _has_random_access(problem)):
        return False
    entry_bytes = 12 if problem.targets.is_sparse else 8
    return _fits_in_workspace(problem, entry_bytes * problem.sampled_statistics.summary.entry_count)


def should_use_proximal_update(settings: Settings, config: SolverConfig) -> bool:
    """Return whether an update of an automatic fit may be a proximal Newton solve. Options for steps ask for SGD."""
    return _has_automatic_steps(config) and (settings.epochs or 1) == 1


def should_use_online_solver(settings: Settings, config: SolverConfig) -> bool:
    """Return whether an SGD update of an automatic fit may use the online solver, which runs only on the local CPU."""
    return _has_automatic_steps(config) and settings.device == "cpu" and settings.cluster is None


def check_unbounded(problem: Problem, method: str) -> None:
    """Raise `OptionError` if ``problem`` bounds a coefficient, which the first-order ``method`` cannot enforce."""
    if problem.penalty.has_bounds:
        raise OptionError(
            f"{format_option('monotonic')} needs the automatic solver; {method} cannot keep a coefficient's sign. "
            f"Use a loss other than 'perceptron', and leave out {format_option('optimizer')}, "
            f"{format_option('learning_rate')}, {format_option('batch_size')} and, in an update, "
            f"{format_option('epochs')}."
        )


def _has_automatic_steps(config: SolverConfig) -> bool:
    """Return whether ``optimizer``, ``learning_rate`` and ``batch_size`` all have their defaults."""
    return config.optimizer is None and config.schedule == "auto" and config.batch_size == 1
