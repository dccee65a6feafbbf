"""The initial Hessian of L-BFGS: that of the null model, exact in a block of columns and diagonal in the others.

At the null model every row has the same curvature, so this is a covariance matrix, and all outputs share it.
"""

import math
from typing import NamedTuple

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import EvaluationPoint, HessianSample
from schuss.data.blocks import Array
from schuss.problem.problem import Problem
from schuss.solvers import costs
from schuss.solvers.newton.linear_algebra import CholeskyFactor, LinearOperator
from schuss.solvers.newton.local_objective import HessianSampling, ProblemScaling

MAX_BLOCK_SIZE = 1500
ROWS_PER_COLUMN = 10
MIN_SAMPLE_ROWS = 2000

MAX_INITIAL_COST = 3
"""In passes. A block that costs more waits, unless it is predicted to pay."""

MIN_SPARSE_BLOCK_SIZE = 100
"""A block of only the densest sparse columns has this many, or more if it then costs at most `SPARSE_BLOCK_PASSES`."""

SPARSE_BLOCK_PASSES = 4
MIN_BLOCK_ENTRY_FRACTION = 0.5
"""A block with fewer of the entries misses the correlations that matter, and distorts the others."""

MAX_INVERSE_SIZE_PER_OUTPUT = 50
"""An inverse costs several factorizations, and then serves all outputs in one matrix product."""

JITTER = 1e-6


class BlockPlan(NamedTuple):
    """The block's columns, the stride of the rows that estimate it, and its cost in passes over all rows."""

    columns: Array
    stride: int
    cost: float
    is_initial: bool = False
    """Whether to build the block before the first step."""


def plan_block(scaling: ProblemScaling, tol: float) -> BlockPlan:
    """Return the plan for all columns or, if they are sparse and that would not pay, for the densest."""
    problem = scaling.problem
    columns = scaling.free_columns
    plan = _plan_columns(problem, columns)
    if plan.cost < math.inf:
        conditioning = costs.measure_conditioning(problem)
        # The factor is what an exact Hessian of independent columns would save.
        saved_passes = costs.estimate_lbfgs_passes(conditioning, tol) * (1 - 1 / conditioning.penalty_factor)
        if plan.cost <= MAX_INITIAL_COST + saved_passes / 2:
            return plan._replace(is_initial=True)
    size = costs.compute_factorable_size(SPARSE_BLOCK_PASSES * costs.estimate_pass_cost(problem))
    size = max(size, MIN_SPARSE_BLOCK_SIZE)
    if problem.targets.is_sparse and size < len(columns):
        density = problem.feature_statistics.density[columns]
        plan = _plan_columns(problem, columns[np.sort(np.argpartition(-density, size)[:size])])
    return plan._replace(is_initial=plan.cost <= MAX_INITIAL_COST)


def _plan_columns(problem: Problem, columns: Array) -> BlockPlan:
    """Return the plan for a block of ``columns``, whose cost is infinite if it is not feasible or would not help."""
    density = problem.feature_statistics.density
    pass_cost = costs.estimate_pass_cost(problem)
    row_entries = float(density[columns].sum())
    is_feasible = 0 < len(columns) <= min(MAX_BLOCK_SIZE, problem.row_count)
    if not (is_feasible and row_entries >= MIN_BLOCK_ENTRY_FRACTION * density.sum()):
        return BlockPlan(columns, 1, math.inf)
    sample_size = max(MIN_SAMPLE_ROWS, ROWS_PER_COLUMN * len(columns) * math.sqrt(len(columns) / row_entries))
    stride = max(1, int(problem.row_count / sample_size))
    gram_cost = costs.estimate_gram_cost(
        problem.row_count / stride, len(columns), row_entries, problem.targets.is_sparse
    )
    return BlockPlan(columns, stride, (gram_cost + costs.estimate_factor_cost(len(columns))) / pass_cost)


def _sum_gram(operator: BlockOperator, sample: HessianSample, plan: BlockPlan) -> Array:
    """Estimate a block's weighted Gram matrix in the plan's centered columns and the intercept."""
    _, weight, _, rows = operator.transform_targets(sample.point.data_fit.target_transform)
    rows = np.ascontiguousarray(rows[:: plan.stride])
    weights = np.full(len(rows), float(plan.stride)) if weight is None else weight[rows] * plan.stride
    return operator.compute_gram(rows, weights, plan.columns, sample)


def compute_block(scaling: ProblemScaling, plan: BlockPlan) -> Array:
    """Return the Hessian of the loss at the null model, in the plan's columns."""
    problem = scaling.problem
    sample = scaling.build_sample(EvaluationPoint(problem.data_fit, np.zeros(0)), HessianSampling(0, None))
    gram = problem.executor.map_reduce(_sum_gram, sample, plan)
    block: Array = gram[:-1, :-1].astype(float) * (problem.initial_model.curvature / problem.total_weight)
    # The sample may have missed a rare column.
    np.fill_diagonal(block, np.maximum(block.diagonal(), scaling.reference_diagonal[plan.columns]))
    return block


def _invert_block(block: Array, output_count: int) -> LinearOperator:
    """Return the function that multiplies each row of its argument by the inverse of ``block``."""
    if len(block) > MAX_INVERSE_SIZE_PER_OUTPUT * output_count:
        factor = CholeskyFactor(len(block)).factorize(block, jitter=JITTER)
        return lambda vectors: np.array([factor.solve(vector) for vector in vectors])
    inverse = np.linalg.inv(block + np.diag(JITTER * block.diagonal()))
    return lambda vectors: vectors @ inverse


class Preconditioner:
    """The inverse of the estimate plus ``l2``. ``block`` is None, or `compute_block` for ``columns``."""

    def __init__(self, scaling: ProblemScaling, l2: Array, columns: Array, block: Array | None) -> None:
        self.inverse_diagonal = scaling.free_mask / (scaling.reference_diagonal + l2)
        self.columns = columns
        self.solve_block: LinearOperator | None = None
        if block is not None:
            self.solve_block = _invert_block(block + np.diag(l2[columns]), scaling.output_count)

    def solve(self, vector: Array) -> Array:
        """Return the inverse times a ``vector`` shaped like the parameters."""
        solution: Array = vector * self.inverse_diagonal
        if self.solve_block is not None:
            solution[:, self.columns] = self.solve_block(vector.take(self.columns, axis=1))
        return solution
