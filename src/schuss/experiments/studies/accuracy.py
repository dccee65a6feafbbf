"""The accuracy of a classifier on the validation rows of a comparison."""

from collections.abc import Callable
from typing import Any

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import DataFit
from schuss.data.blocks import Array
from schuss.problem.problem import Problem

type ScoreFunction = Callable[[Any, DataFit, Array, Array], Array]
"""``compute_scores(operator, data_fit, params, row_indices)``, offset included. It must be picklable."""


def build_accuracy_problem(validation_problem: Problem | None) -> Problem | None:
    """Return a classifier's validation problem without class weights, which `Model.evaluate` ignores too."""
    if validation_problem is None or not validation_problem.objective.target_transform.class_count:
        return None
    target_transform = validation_problem.objective.target_transform._replace(class_weights=None)
    unweighted = validation_problem.with_objective(target_transform=target_transform)
    return unweighted.with_rows(target_transform.holdouts)


def compute_accuracy(problem: Problem, compute_scores: ScoreFunction, params: Array) -> float:
    """Return the weighted fraction of the rows of ``problem`` whose class has the highest score."""
    arguments = compute_scores, problem.data_fit, params
    return problem.executor.map_reduce(_sum_correct_weights, *arguments, whole_blocks=True) / problem.total_weight


def _sum_correct_weights(
    operator: BlockOperator, compute_scores: ScoreFunction, data_fit: DataFit, params: Array
) -> float:
    target, weight, _, rows = operator.transform_targets(data_fit.target_transform)
    scores = compute_scores(operator, data_fit, params, rows)
    is_correct = (scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(axis=1)) == target[rows]
    return float(is_correct.sum() if weight is None else weight[rows][is_correct].sum())
