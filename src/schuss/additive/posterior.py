"""The Laplace approximation at a fit: each parameter's effective degrees of freedom, and the core's covariance."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from schuss.backends.cpu.coded.operator import CodedOperator
from schuss.backends.queries import EvaluationPoint
from schuss.data.blocks import Array
from schuss.solvers.newton.core_hessian import CoreFactor, CoreHessian
from schuss.solvers.newton.local_objective import Iterate, LocalObjective

MIN_EDF = 1e-12


class Posterior(NamedTuple):
    """The inverse of the objective's Hessian: exact within the core, and diagonal elsewhere.

    Attributes
    ----------
    edf, variances
        The diagonals of the inverse times the loss's Hessian, and of the inverse, with shape (outputs, parameters).
    core_indices, roots
        For each output, the parameters in the core, and ``R`` such that ``R @ R.T`` is their block of the inverse.
    """

    edf: Array
    variances: Array
    core_indices: list[Array]
    roots: list[Array]


def compute_posterior(
    hessian: CoreHessian, objective: LocalObjective, iterate: Iterate, attenuations: Array
) -> Posterior:
    """Return the posterior at ``iterate``. A parameter that a bound holds at 0 counts as fixed.

    ``attenuations`` corrects the operator's diagonal; see `MarginBasis`.
    """
    penalty = objective.penalty
    sketch = hessian.get_sketch(objective, iterate)
    is_free = (iterate.params != 0) | ~penalty.nonsmooth_mask
    if penalty.has_bounds:
        factor = CoreFactor(sketch, objective.min_diagonal, is_free)
    else:
        factor = hessian.get_factor(sketch, objective.min_diagonal)
    variances = 1 / (sketch.diagonal * np.append(attenuations, 1.0) + penalty.l2 + 1e-300)
    roots = [lapack.dtrtri(upper)[0] for upper in factor.factors]
    for output, (indices, root) in enumerate(zip(factor.indices, roots, strict=True)):
        variances[output, indices] = np.einsum("ij,ij->i", root, root)
    edf = (1 - penalty.l2 * variances).clip(MIN_EDF) * is_free
    return Posterior(edf[:, :-1], (variances * is_free)[:, :-1], factor.indices, roots)


class Information(NamedTuple):
    """Sums over the rows, of weight ``w``, derivative ``g`` and curvature ``h``."""

    squares: float
    """Of ``(w * g)^2``."""
    frequency_squares: float
    """Of ``w * g^2``."""
    curvature: float
    """Of ``w * h``."""
    pearson: float
    """Of ``w * g^2 / h``."""


def sum_information(operator: CodedOperator, point: EvaluationPoint) -> Information:
    """Return a block's `Information` at ``point``."""
    rows, derivatives, curvatures = operator.get_row_terms(point)
    squares = np.einsum("ik,ik->i", derivatives, derivatives)
    curvatures = curvatures.sum(axis=1)
    weight = operator.transform_targets(point.data_fit.target_transform).weight
    frequency_squares = squares if weight is None else squares / weight[rows]
    return Information(*(float(each.sum()) for each in (squares, frequency_squares, curvatures, squares / curvatures)))


def draw_gradient_noise(operator: CodedOperator, point: EvaluationPoint, seed: int) -> Array:
    """Return a random vector whose covariance is the Hessian of the summed loss."""
    rows, _, curvatures = operator.get_row_terms(point)
    signs = np.sign(operator.draw_uniform(seed, curvatures.size) - 0.5).reshape(curvatures.shape)
    if not point.data_fit.is_multinomial:
        return operator.accumulate_rows(rows, np.sqrt(curvatures) * signs)
    probabilities = operator.get_forward_pass(point).curvature
    weight = operator.transform_targets(point.data_fit.target_transform).weight
    noise = np.sqrt(probabilities if weight is None else probabilities * weight[rows, None]) * signs
    return operator.accumulate_rows(rows, noise - probabilities * noise.sum(axis=1, keepdims=True))
