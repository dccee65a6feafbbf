"""The predicted cost of each solver and of its basic operations, in nanoseconds on one core. Only their ratios matter.

The constants are fitted to generated problems of the benchmark ``shapes``.
"""

import math
from typing import NamedTuple

import numpy as np

from schuss.formulas.penalty_factor import solve_penalty_factor
from schuss.problem.problem import Problem

PASS_OVERHEAD = 1e5
ROW_COST = 6
OUTPUT_COST = 7
"""For each row and output."""

SPARSE_ROW_COST = 15
PARAMETER_COST = 30
"""The arithmetic on vectors of parameters that goes with a pass."""

DENSE_ENTRY_COST = 0.3
DENSE_ENTRY_OUTPUT_COST = 0.13
SPARSE_ENTRY_COST = 1.5
SPARSE_ENTRY_OUTPUT_COST = 0.3

DENSE_PRODUCT_COST = 0.025
"""For each row and pair of columns in a Gram matrix, counting both orders."""

SPARSE_PRODUCT_COST = 0.5
MATRIX_ENTRY_COST = 16
FACTOR_PRODUCT_COST = 0.02
LAPACK_SPEEDUP = 2

SDCA_ROW_COST = 120
SDCA_OUTPUT_COST = 70
SDCA_ENTRY_FACTOR = 1.8

NEWTON_OVERHEAD = 1e7
NEWTON_PASS_COUNT = 7
NEWTON_ROWS_PER_VARIABLE = 12

TYPICAL_TOL = 1e-4
MAX_MEASURED_COLUMNS = 2048
FACTOR_STEP_COUNT = 4


def estimate_pass_cost(problem: Problem) -> float:
    """Return the cost of the objective and its gradient."""
    output_count, parameter_count = problem.shape
    entry_count = problem.sampled_statistics.summary.entry_count
    row_cost = ROW_COST + OUTPUT_COST * output_count
    row_cost += SPARSE_ROW_COST * problem.targets.is_sparse
    entry_cost = _estimate_entry_cost(problem)
    parameter_cost = PARAMETER_COST * output_count * parameter_count
    return PASS_OVERHEAD + row_cost * problem.row_count + entry_cost * entry_count + parameter_cost


def _estimate_entry_cost(problem: Problem) -> float:
    """Return the cost of one stored value in a pass."""
    if problem.targets.is_sparse:
        return SPARSE_ENTRY_COST + SPARSE_ENTRY_OUTPUT_COST * problem.shape[0]
    return DENSE_ENTRY_COST + DENSE_ENTRY_OUTPUT_COST * problem.shape[0]


def estimate_gram_cost(row_count: float, size: int, row_entries: float, is_sparse: bool) -> float:
    """Return the cost of a Gram matrix of ``size`` columns, in which a row has ``row_entries`` non-zeros."""
    row_cost = SPARSE_PRODUCT_COST * (row_entries + 4) ** 2 if is_sparse else size * (DENSE_PRODUCT_COST * size + 1)
    return row_count * row_cost + MATRIX_ENTRY_COST * size**2


def estimate_factor_cost(size: int) -> float:
    """Return the cost of a Cholesky factorization."""
    return size**2 * (FACTOR_PRODUCT_COST * size + MATRIX_ENTRY_COST / 2)


def compute_factorable_size(cost: float) -> int:
    """Return about the largest size of a matrix that can be assembled and factored at ``cost``."""
    return int(min((cost / 2 / FACTOR_PRODUCT_COST) ** (1 / 3), (cost / 2 / MATRIX_ENTRY_COST) ** (1 / 2)))


class Conditioning(NamedTuple):
    """Two properties of the Hessian at the null model, relative to an L2 penalty, that predict iteration counts.

    ``dual_curvature`` is a row's mean squared norm over the penalty. ``penalty_factor`` is that of
    `schuss.formulas.penalty_factor`: the rows' kernel matrix acts as a penalty so many times as strong.
    That speeds SDCA, and makes the Hessian's diagonal precondition badly.
    """

    dual_curvature: float
    penalty_factor: float


def measure_conditioning(problem: Problem) -> Conditioning:
    """Return the conditioning of a problem whose coefficients all have an L2 penalty, from some of its columns."""
    statistics = problem.feature_statistics
    stride = 1 + statistics.feature_count // MAX_MEASURED_COLUMNS
    columns = slice(0, statistics.feature_count, stride)
    sample = statistics.select_features(columns)
    scale = problem.initial_model.curvature / problem.penalty.l2[columns]
    ratios = sample.variance * scale
    row_count = problem.row_count / stride
    dual_curvature = float(ratios.sum() + np.square(sample.mean) @ scale) / row_count
    return Conditioning(dual_curvature, solve_penalty_factor(ratios, row_count, FACTOR_STEP_COUNT))


def estimate_sdca_epoch_cost(problem: Problem) -> float:
    """Return the cost of a step on each row."""
    output_count = problem.shape[0]
    entry_cost = SDCA_ENTRY_FACTOR * _estimate_entry_cost(problem) * problem.sampled_statistics.summary.entry_count
    return PASS_OVERHEAD + problem.row_count * (SDCA_ROW_COST + SDCA_OUTPUT_COST * output_count) + entry_cost


def estimate_sdca_epochs(conditioning: Conditioning, tol: float) -> float:
    """Return the epochs that SDCA takes on independent columns."""
    condition = (1 + conditioning.dual_curvature) / conditioning.penalty_factor
    return (6 * condition - 2) * _count_relative_digits(tol)


def estimate_lbfgs_passes(conditioning: Conditioning, tol: float) -> float:
    """Return the passes that L-BFGS takes on independent columns."""
    pass_count = (8 + 2 * math.log2(1 + conditioning.dual_curvature)) * conditioning.penalty_factor
    return pass_count * _count_relative_digits(tol)


def estimate_wide_lbfgs_passes(conditioning: Conditioning, tol: float) -> float:
    """Return the passes that L-BFGS takes on more dense columns than rows, with a diagonal preconditioner."""
    return (20 + 10 * math.sqrt(conditioning.dual_curvature)) * _count_relative_digits(tol)


def estimate_newton_cost(problem: Problem, conditioning: Conditioning) -> float:
    """Return the cost of matrix-free subsampled Newton, whose products are passes over a sample of the rows."""
    output_count, parameter_count = problem.shape
    pass_cost = estimate_pass_cost(problem)
    pass_cost += PARAMETER_COST * output_count * parameter_count * (problem.executor.block_count - 1)
    sampled_fraction = min(1.0, NEWTON_ROWS_PER_VARIABLE * output_count * parameter_count / problem.row_count)
    product_count = (16 + 4 * math.log2(1 + conditioning.dual_curvature)) * math.sqrt(conditioning.penalty_factor)
    return NEWTON_OVERHEAD + pass_cost * (NEWTON_PASS_COUNT + sampled_fraction * product_count)


def estimate_row_space_cost(problem: Problem) -> float:
    """Return the cost of row-space Newton."""
    row_count = problem.row_count
    step_count = 1 if problem.is_least_squares else NEWTON_PASS_COUNT
    kernel_cost = estimate_gram_cost(problem.shape[1], row_count, row_count, is_sparse=False) / 2
    factor_cost = estimate_factor_cost(row_count) / LAPACK_SPEEDUP
    return kernel_cost + step_count * factor_cost + (2 + step_count) * estimate_pass_cost(problem)


def _count_relative_digits(tol: float) -> float:
    """Return the work of a linearly convergent method to reach ``tol``, relative to that for `TYPICAL_TOL`."""
    return max(math.log(tol + 1e-16) / math.log(TYPICAL_TOL), 1.0)
