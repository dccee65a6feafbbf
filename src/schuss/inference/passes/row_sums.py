"""The queries of inference. Each evaluates a block's rows in chunks, and returns sums in working coordinates.

The loss is half the deviance, in the user's units. A softmax model has a contrast for each class but the first, whose
scores are 0. Any other model has one contrast.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import DataFit, EvaluationPoint
from schuss.backends.summaries import merge_results
from schuss.data.blocks import Array
from schuss.inference.passes.design import CHUNK_VALUES, Design, split_range
from schuss.inference.passes.likelihoods import compute_expected_curvature, compute_saturated_terms, has_canonical_link

CHUNK_ROWS = 2**15

MIN_LEVERAGE_COMPLEMENT = 1e-9
"""A row whose leverage is this near to 1 is fitted exactly, so its residual says nothing of its variance."""


class QueryRunner(Protocol):
    """The part of an `Executor` that inference uses."""

    def map_reduce[*Args, Result](self, query: Callable[[Any, *Args], Result], /, *args: *Args) -> Result: ...


@dataclass(frozen=True, eq=False, repr=False)
class LikelihoodPoint:
    """Where to evaluate the rows: at the stored ``params``, of shape (contrasts, feature_count + 1).

    With ``is_frequency``, a stored weight counts repeated rows. A derivative below ``min_derivative`` counts as 0, with
    its curvature: that is the limit for a row that an infinite estimate fits exactly.
    """

    data_fit: DataFit
    design: Design
    params: Array
    is_frequency: bool
    min_derivative: float = 0.0

    @property
    def evaluation_point(self) -> EvaluationPoint:
        """The point as operators take it, with a row of parameters for every class."""
        if not self.data_fit.is_multinomial:
            return EvaluationPoint(self.data_fit, self.params)
        return EvaluationPoint(self.data_fit, np.pad(self.params, ((1, 0), (0, 0))))

    def with_params(self, params: Array) -> Self:
        return dataclasses.replace(self, params=params)


class RowChunk(NamedTuple):
    """Some rows' loss terms. ``selector`` indexes a block's vectors, and ``weight`` is ``frequency`` times a precision.

    ``derivatives`` has a column for each contrast. ``curvatures`` has one column, or a softmax's probabilities.
    """

    rows: Array
    selector: Array | slice
    weight: Array
    frequency: Array
    scores: Array
    values: Array
    derivatives: Array
    curvatures: Array


def iterate_chunks(operator: BlockOperator, point: LikelihoodPoint, subset: Array | None = None) -> Iterator[RowChunk]:
    """Evaluate the rows of positive weight, or those at the increasing indices ``subset``."""
    data_fit = point.data_fit
    params = point.evaluation_point.params
    _, weights, offsets, all_rows = operator.transform_targets(data_fit.target_transform)
    all_rows = all_rows if subset is None else subset
    counts = operator.block.weight if point.is_frequency else None
    # Each chunk also pays for a matrix of the parameters.
    chunk_size = max(CHUNK_ROWS, params.size**2 // 16) // len(params)
    ones = np.ones(min(chunk_size, len(all_rows)))
    for chunk in split_range(len(all_rows), chunk_size):
        rows = all_rows[chunk]
        selector = chunk if len(all_rows) == operator.block.row_count else rows.astype(np.intp)
        scores = operator.compute_scores(rows, params)
        if offsets is not None:
            scores += offsets[selector].reshape(len(rows), -1)
        values, derivatives, curvatures = operator.compute_loss_terms(data_fit, rows, scores)
        if point.min_derivative:
            is_flat = np.abs(derivatives) < point.min_derivative
            derivatives[is_flat] = 0
            curvatures[is_flat & (curvatures < 2 * point.min_derivative)] = 0
        weight = ones[: len(rows)] if weights is None else weights[selector]
        frequency = ones[: len(rows)] if counts is None else counts[selector]
        yield RowChunk(
            rows, selector, weight, frequency, scores, values, derivatives[:, -len(point.params) :], curvatures
        )


def get_expected_curvatures(chunk: RowChunk, point: LikelihoodPoint) -> Array:
    """Return the expectation of ``chunk.curvatures`` over the targets."""
    loss = point.data_fit.loss
    return chunk.curvatures if has_canonical_link(loss) else compute_expected_curvature(loss, chunk.scores)


class NewtonSums(NamedTuple):
    """The weighted sums of the loss, its stored gradient, and its Hessian in working coordinates."""

    value: float
    gradient: Array
    hessian: Array


def sum_newton_terms(operator: BlockOperator, point: LikelihoodPoint, is_expected: bool) -> NewtonSums | None:
    """Return a block's `NewtonSums`. If ``is_expected``, the Hessian is the expected information."""
    total: NewtonSums | None = None
    for chunk in iterate_chunks(operator, point):
        weight = chunk.weight[:, None]
        curvatures = get_expected_curvatures(chunk, point) if is_expected else chunk.curvatures
        roots = np.sqrt(weight) * curvatures if point.data_fit.is_multinomial else np.sqrt(weight * curvatures)
        hessian = point.design.sum_outer_products(operator, point.evaluation_point, chunk.rows, roots)
        if point.data_fit.is_multinomial:
            hessian = _assemble_softmax_hessian(hessian, roots.shape[1])
        gradient = operator.accumulate_rows(chunk.rows, weight * chunk.derivatives)
        total = merge_results(total, NewtonSums(float((chunk.weight @ chunk.values).sum()), gradient, hessian))
    return total


def _assemble_softmax_hessian(products: Array, class_count: int) -> Array:
    """Return the contrasts' part of ``sum(kron(diag(p) - p p', x x'))``, given ``sum(kron(p p', x x'))``.

    A diagonal block is minus the sum of the other blocks in its row, which avoids the cancellation in ``p - p^2``.
    """
    size = len(products) // class_count
    blocks = -products.reshape(class_count, size, class_count, size)
    for index in range(class_count):
        blocks[index, :, index] = 0
        blocks[index, :, index] = -blocks[index].sum(axis=1)
    return blocks[1:, :, 1:].reshape((class_count - 1) * size, -1)


def sum_design_products(operator: BlockOperator, point: LikelihoodPoint) -> Array | None:
    """Return the Gram matrix of the working features under the rows' own weights, which does not depend on the fit."""
    total: Array | None = None
    for chunk in iterate_chunks(operator, point):
        roots = np.sqrt(chunk.weight)[:, None]
        products = point.design.sum_outer_products(operator, point.evaluation_point, chunk.rows, roots)
        total = merge_results(total, products)
    return total


class SummaryRequest(NamedTuple):
    """The arguments of `sum_summary_terms`.

    Attributes
    ----------
    dispersion
        The dispersion at which to evaluate the saturated likelihood.
    has_exposure
        Whether the offsets are the logarithms of exposures.
    leverage_power
        None if the scores' outer products are not needed. Otherwise each is divided by ``1 - leverage`` to this power.
    information_factor
        A factor of the inverse information, as stored parameters of shape (rank, contrasts, feature_count + 1).
    """

    dispersion: float
    has_exposure: bool
    leverage_power: int | None
    information_factor: Array | None


class SummarySums(NamedTuple):
    """``totals`` has the sums of ``[x, 1]`` under the counts, and under the weights times any exposures."""

    value: float
    pearson: float
    saturated_log_likelihood: float
    totals: Array
    score_products: Any
    exact_row_count: int


def sum_summary_terms(operator: BlockOperator, point: LikelihoodPoint, request: SummaryRequest) -> SummarySums | None:
    """Return a block's `SummarySums`."""
    target = operator.transform_targets(point.data_fit.target_transform).target
    total: SummarySums | None = None
    for chunk in iterate_chunks(operator, point):
        precision = chunk.weight / chunk.frequency
        saturated = compute_saturated_terms(point.data_fit.loss, target[chunk.selector], precision, request.dispersion)
        products = None
        exact_row_count = 0
        if request.leverage_power is not None:
            derivatives, exact_row_count = _adjust_for_leverage(operator, point, request, chunk, precision)
            roots = derivatives * (precision * np.sqrt(chunk.frequency))[:, None]
            products = point.design.sum_outer_products(operator, point.evaluation_point, chunk.rows, roots)
        sums = SummarySums(
            value=float((chunk.weight @ chunk.values).sum()),
            pearson=_sum_pearson_terms(chunk, point),
            saturated_log_likelihood=float((chunk.frequency * saturated).sum()),
            totals=operator.accumulate_rows(
                chunk.rows, compute_total_weights(operator, point, chunk, request.has_exposure)
            ),
            score_products=products,
            exact_row_count=exact_row_count,
        )
        total = merge_results(total, sums)
    return total


def compute_total_weights(
    operator: BlockOperator, point: LikelihoodPoint, chunk: RowChunk, has_exposure: bool
) -> Array:
    """Return two columns: each row's count, and its weight times any exposure."""
    offsets = operator.transform_targets(point.data_fit.target_transform).offset
    exposures = np.exp(offsets[chunk.selector]) if has_exposure and offsets is not None else 1.0
    return np.column_stack([chunk.frequency, chunk.weight * exposures])


def _sum_pearson_terms(chunk: RowChunk, point: LikelihoodPoint) -> float:
    """Return Pearson's statistic, which is NaN for a softmax."""
    if point.data_fit.is_multinomial:
        return np.nan
    variances = np.maximum(get_expected_curvatures(chunk, point)[:, 0], np.finfo(float).tiny)
    return float(chunk.weight @ (np.square(chunk.derivatives[:, 0]) / variances))


def _adjust_for_leverage(
    operator: BlockOperator, point: LikelihoodPoint, request: SummaryRequest, chunk: RowChunk, precision: Array
) -> tuple[Array, int]:
    """Return the derivatives over ``(1 - leverage)^(leverage_power / 2)``, and the number of rows of leverage 1."""
    factor = request.information_factor
    if not request.leverage_power or factor is None or not len(factor):
        return chunk.derivatives, 0
    rank, contrast_count, width = factor.shape
    basis = factor.transpose(1, 0, 2).reshape(-1, width)
    # The covariance of each row's scores, times its precision.
    covariances = np.empty((len(chunk.rows), contrast_count, contrast_count))
    for part in split_range(len(chunk.rows), max(CHUNK_VALUES // len(basis), width)):
        projections = operator.compute_scores(chunk.rows[part], basis).reshape(-1, contrast_count, rank)
        covariances[part] = np.einsum("iar,ibr->iab", projections, projections)
    covariances *= precision[:, None, None]
    if point.data_fit.is_multinomial:
        return _adjust_softmax_derivatives(chunk, covariances, request.leverage_power)
    multipliers = _compute_multipliers(
        get_expected_curvatures(chunk, point) * covariances[:, 0], request.leverage_power
    )
    return chunk.derivatives * multipliers, int(np.count_nonzero(multipliers == 0))


def _compute_multipliers(leverages: Array, power: int) -> Array:
    """Return ``(1 - leverages)^(-power / 2)``, or 0 where a leverage is 1."""
    complements = 1 - leverages
    return np.where(complements > MIN_LEVERAGE_COMPLEMENT, complements ** (-power / 2), 0.0)


def _adjust_softmax_derivatives(chunk: RowChunk, covariances: Array, power: int) -> tuple[Array, int]:
    """Return ``(I - W Q)^(-power / 2) s``, for each row's Hessian ``W``, ``covariances`` ``Q`` and derivatives ``s``.

    With ``W = R R'``, that is ``s + R f(R' Q R) R' Q s`` for ``f(h) = ((1 - h)^(-power / 2) - 1) / h``.
    """
    probabilities = chunk.curvatures
    roots = (np.eye(probabilities.shape[1])[1:] - probabilities[:, 1:, None]) * np.sqrt(probabilities)[:, None, :]
    projected = roots.mT @ covariances
    leverages, eigenvectors = np.linalg.eigh(projected @ roots)
    leverages = np.maximum(leverages, MIN_LEVERAGE_COMPLEMENT)
    multipliers = _compute_multipliers(leverages, power)
    components = np.matvec(eigenvectors.mT @ projected, chunk.derivatives) * (multipliers - 1) / leverages
    derivatives = chunk.derivatives + np.matvec(roots @ eigenvectors, components)
    return derivatives, int(np.count_nonzero((multipliers == 0).any(axis=1)))


def count_observations(operator: BlockOperator, point: LikelihoodPoint) -> float:
    """Return the sum of the frequency weights of a block's training rows."""
    rows = operator.transform_targets(point.data_fit.target_transform).rows
    return float(len(rows) if operator.block.weight is None else operator.block.weight[rows].sum())
