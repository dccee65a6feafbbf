"""``alpha="cv"``: choose the penalty by cross-validation, along a regularization path of warm starts."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from schuss.backends.queries import Holdout
from schuss.backends.selection import is_in_host_memory
from schuss.data.blocks import Array
from schuss.formulas.shuffling import hash_row_indices
from schuss.parallel import parallel_map
from schuss.problem.problem import Problem
from schuss.solvers.column_merging import ColumnMerging, merge_singleton_columns
from schuss.solvers.path import build_path_minimizer
from schuss.solvers.selection import Method, choose_method

FOLD_COUNT = 5
GRID_RATIO = 10**0.25
GRID_SIZE = 33

SEGMENT_SIZE = 5
"""A fold solves this many consecutive penalties, since switching to another fold prepares its rows again."""

SERIAL_METHODS = Method.SDCA, Method.COORDINATE_DESCENT
FOLD_BYTES_PER_VALUE = 64
"""The part of the memory budget that a fold takes for each stored value, parameter and score."""

MAX_ALPHAS_WITHOUT_IMPROVEMENT = 3
"""The automatic grid ends after this many consecutive penalties that do not improve on the best."""

MIN_IMPROVEMENT = 1e-5
"""On the automatic grid, the validation loss must decrease by this fraction to count as an improvement."""


class Fold(NamedTuple):
    """The same objective on training and on validation rows."""

    training: Problem
    validation: Problem


class PathRecord(NamedTuple):
    """One row of ``model.path``, whose keys are these fields."""

    alpha: float
    validation_loss: float
    standard_error: float
    nonzeros: int


class PathResult(NamedTuple):
    """The columns of the path's records, the best penalty, and the first fold's parameters at that penalty."""

    table: dict[str, Array]
    alpha: float
    params: Array


def assign_folds(row_count: int, seed: int = 0) -> Array:
    """Return the index of the fold in which each row is held out."""
    fold_indices: Array = (hash_row_indices(np.arange(row_count, dtype=float), seed + 1) * FOLD_COUNT).astype(int)
    return fold_indices


def split_folds(problem: Problem, seed: int, stack: contextlib.ExitStack | None = None) -> list[Fold]:
    """Return the folds of `assign_folds`. They share the whole problem's feature statistics and initial model.

    With a ``stack``, each gets a serial executor of its own, so that threads can solve several at once.
    """
    _ = problem.feature_statistics, problem.initial_model  # the copies inherit what has been computed
    outer_holdouts = problem.objective.target_transform.holdouts
    folds = []
    for index in range(FOLD_COUNT):
        holdout = Holdout(seed + 1, index / FOLD_COUNT, (index + 1) / FOLD_COUNT)
        executor = problem.executor
        if stack is not None and is_in_host_memory(executor):
            executor = stack.enter_context(executor.replace_source(executor.source, thread_count=1))
        training = problem.with_rows((*outer_holdouts, holdout), executor)
        validation = problem.with_rows((*outer_holdouts, holdout._replace(inside=True)), executor)
        folds.append(Fold(training, validation))
    return folds


def _build_null_params(problem: Problem) -> Array:
    """Return the parameters of the initial model, whose coefficients are 0."""
    params = np.zeros(problem.shape)
    params[:, -1] = problem.initial_model.intercept
    return params


def build_alpha_grid(problem: Problem) -> Array:
    """Return decreasing penalties, from one at which the coefficients are 0 or nearly so."""
    objective = problem.objective
    factors = objective.penalty_factors
    inverse_factors = 1.0 if factors is None else 1 / np.where(factors > 0, factors, np.inf)
    if objective.l1_ratio > 0:
        gradient = problem.compute_value_and_gradient(_build_null_params(problem)).gradient
        gradient = problem.transform.gradient_to_standardized(gradient)
        max_alpha = float(np.abs(gradient[:, :-1] * inverse_factors).max(initial=0)) / max(objective.l1_ratio, 1e-3)
    else:
        max_variance = float(
            (problem.feature_statistics.variance / objective.scale**2 * inverse_factors).max(initial=0)
        )
        max_alpha = 10 * problem.initial_model.curvature * max_variance
    grid: Array = (max_alpha or 1.0) / GRID_RATIO ** np.arange(GRID_SIZE)
    return grid


def _solve_segment(
    fold: Fold, alphas: Array, params: Array, reference_path: list[Array], tol: float, seed: int
) -> Iterator[tuple[float, Array]]:
    """Yield the validation loss and the approximate minimizer at each of ``alphas``, starting from ``params``.

    ``reference_path`` is empty, or another fold's start and minimizers. Each warm start then makes that fold's change.
    """
    problem = fold.training
    minimize_objective = build_path_minimizer(problem.with_objective(alpha=float(alphas[-1])), tol, seed)
    for index, alpha in enumerate(alphas.tolist()):
        if reference_path:
            reference = reference_path[index + 1]
            params = params + (reference - reference_path[index]) * (reference != 0)
        with np.errstate(all="ignore"):
            params = minimize_objective(problem.with_objective(alpha=alpha), params)
        yield fold.validation.compute_mean_loss(params), params


def _solve_folds(
    folds: Sequence[Fold], alphas: Array, fold_params: list[Array], thread_count: int, tol: float, seed: int
) -> tuple[Array, list[Array]]:
    """Advance ``fold_params`` along ``alphas``. Return the losses by alpha and fold, and the first fold's path."""
    losses = np.zeros((len(alphas), len(folds)))
    first_path = [fold_params[0]]

    def solve_fold(fold_index: int) -> None:
        reference_path = first_path if fold_index and thread_count == 1 else []
        solutions = _solve_segment(folds[fold_index], alphas, fold_params[fold_index], reference_path, tol, seed)
        for index, (loss, params) in enumerate(solutions):
            losses[index, fold_index] = loss
            fold_params[fold_index] = params
            if not fold_index:
                first_path.append(params)

    parallel_map(solve_fold, range(len(folds)), thread_count)
    return losses, first_path[1:]


def _count_fold_threads(problem: Problem, tol: float) -> int:
    """Return how many folds to solve at once: one, unless the solver is serial and their workspaces fit in memory."""
    executor = problem.executor
    if not (is_in_host_memory(executor) and choose_method(problem, tol, cold=False) in SERIAL_METHODS):
        return 1
    value_count = problem.sampled_statistics.summary.entry_count + problem.shape[0] * (
        problem.shape[1] + problem.row_count
    )
    affordable_count = (executor.memory_budget or sys.maxsize) // (FOLD_BYTES_PER_VALUE * value_count)
    return max(1, min(executor.thread_count, FOLD_COUNT, affordable_count))


def cross_validate(
    problem: Problem, validation_problem: Problem | None, grid: ArrayLike | None, tol: float, seed: int
) -> PathResult:
    """Choose among the penalties ``grid``, on ``validation_problem`` or else on the folds of `split_folds`.

    A ``grid`` of None takes `build_alpha_grid`'s, and stops once the loss stops improving.
    """
    alphas = build_alpha_grid(problem) if grid is None else np.sort(np.asarray(grid, dtype=float))[::-1]
    search = functools.partial(_search_path, alphas=alphas, tol=tol, seed=seed, stops_early=grid is None)
    if validation_problem is not None:
        return search([Fold(problem, validation_problem)], 1, None)
    merging = merge_singleton_columns(problem)
    problem = merging.problem if merging else problem
    thread_count = _count_fold_threads(problem, tol)
    with contextlib.ExitStack() as stack:
        result = search(split_folds(problem, seed, stack if thread_count > 1 else None), thread_count, merging)
    return result._replace(params=merging.expand_params(result.params)) if merging else result


def _search_path(
    folds: Sequence[Fold],
    thread_count: int,
    merging: ColumnMerging | None,
    *,
    alphas: Array,
    tol: float,
    seed: int,
    stops_early: bool,
) -> PathResult:
    """Solve each fold at the decreasing ``alphas``. If the folds are of merged columns, ``merging`` counts theirs."""
    min_improvement = MIN_IMPROVEMENT if stops_early else 0.0
    fold_weights = [fold.validation.total_weight for fold in folds]
    fold_params = [_build_null_params(folds[0].training)] * len(folds)
    records: list[PathRecord] = []
    best_loss = math.inf
    best_index = 0
    best_params = fold_params[0]
    for start in range(0, len(alphas), SEGMENT_SIZE):
        segment = alphas[start : start + SEGMENT_SIZE]
        losses, first_path = _solve_folds(folds, segment, fold_params, thread_count, tol, seed)
        mean_losses = np.average(losses, axis=1, weights=fold_weights)
        standard_errors = losses.std(axis=1) / math.sqrt(max(len(folds) - 1, 1))
        for alpha, loss, error, params in zip(segment, mean_losses, standard_errors, first_path, strict=True):
            if loss < best_loss * (1 - min_improvement):
                best_loss = loss
                best_index = len(records)
                best_params = params
            nonzero_count = merging.count_nonzeros(params) if merging else int(np.count_nonzero(params[:, :-1]))
            records.append(PathRecord(alpha, loss, error, nonzero_count))
        # The loss is constant for as long as the penalty keeps every coefficient at 0.
        has_changed = best_index > 0 or mean_losses[-1] > best_loss * (1 + MIN_IMPROVEMENT)
        if stops_early and has_changed and len(records) - best_index > MAX_ALPHAS_WITHOUT_IMPROVEMENT:
            break
    table = {name: np.array([getattr(record, name) for record in records]) for name in PathRecord._fields}
    return PathResult(table, float(alphas[best_index]), best_params)
