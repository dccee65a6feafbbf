"""Minimize one problem at a decreasing sequence of ``alpha``, without certificates, reusing what each solver can."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from schuss.data.blocks import Array
from schuss.problem.problem import Problem
from schuss.solvers import selection
from schuss.solvers.certified import CertifiedSolver
from schuss.solvers.config import AUTO_SOLVER_MAX_EPOCHS
from schuss.solvers.newton.hessian import HessianFailure
from schuss.solvers.newton.incremental_hessian import IncrementalHessian
from schuss.solvers.newton.local_objective import ProblemScaling
from schuss.solvers.newton.solver import approximate_minimizer
from schuss.solvers.newton.subsampled_hessian import SubsampledHessian
from schuss.solvers.selection import Method
from schuss.solvers.state import TrainingState

if TYPE_CHECKING:
    from schuss.solvers.sdca.sdca import SDCASolver, SDCAState

type Minimizer = Callable[[Problem, Array], Array]
"""Takes the problem at the next ``alpha`` and a start, and returns parameters within about ``tol`` of its minimum."""

L1_GAP_OVERSTATEMENT = 10
"""Without an L2 term, the duality gap is about the square root of the true gap, and exceeds it by more than this."""

NEWTON_MIN_ROWS_PER_VARIABLE = 10
"""With this many rows for each parameter, Newton's one or two uncertified steps cost less than L-BFGS's passes."""

SDCA_GAP_OVERSTATEMENT = 2
"""SDCA's gap is the sum of the primal and the dual one, which are about equal."""


def build_path_minimizer(problem: Problem, tol: float, seed: int) -> Minimizer:
    """Return the minimizer for a path that ends at the ``alpha`` of ``problem``, which selects the method."""
    # With one metric for the whole path, the rows' norms are computed once.
    get_metric = functools.cache(lambda: ProblemScaling(problem).metric)

    def minimize_by_subsampling(penalized: Problem, start: Array) -> Array:
        subsampled = SubsampledHessian(penalized, seed, cold=False)
        subsampled.scaling.metric = get_metric()
        return approximate_minimizer(subsampled, penalized, start, tol)

    method = selection.choose_method(problem, tol, cold=False)
    is_tall = problem.row_count >= NEWTON_MIN_ROWS_PER_VARIABLE * math.prod(problem.shape)
    if method is Method.SUBSAMPLED_NEWTON or (method is Method.LBFGS and is_tall):
        return minimize_by_subsampling
    if method is Method.EXACT_NEWTON:
        return functools.partial(_run_exact_newton, IncrementalHessian(problem, tol, seed), minimize_by_subsampling)
    if method is Method.SDCA:
        solver = selection.build_solver(method, problem, SDCA_GAP_OVERSTATEMENT * tol, seed, cold=False)
        return _DualPath(cast("SDCASolver", solver), minimize_by_subsampling)
    overstatement = L1_GAP_OVERSTATEMENT if problem.objective.l1_ratio == 1 else 1
    solver = selection.build_solver(method, problem, overstatement * tol, seed, cold=False)
    assert isinstance(solver, CertifiedSolver)
    return functools.partial(_run_certified_solver, solver, minimize_by_subsampling)


def _run_exact_newton(hessian: IncrementalHessian, fallback: Minimizer, problem: Problem, start: Array) -> Array:
    with contextlib.suppress(HessianFailure):
        return approximate_minimizer(hessian, problem, start, hessian.tol)
    return fallback(problem, start)


def _run_certified_solver(solver: CertifiedSolver, fallback: Minimizer, problem: Problem, start: Array) -> Array:
    solver.set_penalty(problem)
    state = TrainingState(start)
    while state.gap is None:
        if solver.run_epochs(state, AUTO_SOLVER_MAX_EPOCHS, lambda: None).is_stalled:
            return fallback(problem, state.params)
    return state.params


class _DualPath:
    """A `Minimizer` that continues from the dual variables of the previous ``alpha``, if it has any."""

    def __init__(self, solver: "SDCASolver", fallback: Minimizer) -> None:
        self.solver = solver
        self.fallback = fallback
        self.dual: SDCAState | None = None

    def __call__(self, problem: Problem, start: Array) -> Array:
        previous_alpha = self.solver.problem.objective.alpha
        self.solver.set_penalty(problem)
        if self.dual is None:
            self.dual = self.solver.initialize_state(start)
        else:
            self.solver.rescale_state(self.dual, previous_alpha / problem.objective.alpha)
        is_converged = self.solver.approximate_minimizer(self.dual)
        params = problem.transform.from_stored(self.dual.coef.T)
        return params if is_converged else self.fallback(problem, params)
