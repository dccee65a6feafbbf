"""Compute the covariance of a fitted additive model, whose coefficients it leaves as they are."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from schuss.additive.result import AdditiveFit, to_solver_fit
from schuss.backends.cpu.coded.operator import CodedOperator
from schuss.backends.executor import Executor
from schuss.backends.selection import open_executor
from schuss.backends.summaries import merge_results
from schuss.backends.term_executor import TermExecutor
from schuss.data.block_store import get_memory_budget
from schuss.data.blocks import Array, BlockSource
from schuss.features.table_encoder import TableEncoder
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import PairTerm, resolve_pairs
from schuss.inference.additive.term_tests import QuadraticForm, build_core_form, compute_test
from schuss.inference.core import Core
from schuss.inference.covariance import compute_inference
from schuss.inference.diagnostics import Diagnosis
from schuss.inference.eligibility import MATRICES_IN_BUDGET
from schuss.inference.estimation import DevianceUnits, build_request, check_is_at_optimum
from schuss.inference.identification import factorize_matrix
from schuss.inference.passes.core_operator import CoreExecutor, CoreSelection, build_unit_metric
from schuss.inference.passes.design import Design
from schuss.inference.passes.row_sums import (
    LikelihoodPoint,
    compute_total_weights,
    get_expected_curvatures,
    iterate_chunks,
)
from schuss.inference.refinement import Iterate, PenalizedLikelihood
from schuss.inference.result import Inference, Status
from schuss.options import Settings
from schuss.training.result import FitResult

MIN_CORE_EDF = 1e-3
"""A parameter with fewer degrees of freedom has nearly its prior, in which it is independent."""

CORE_SIZE_RANGE = 400, 1500
CORE_WORK = 2e11
"""Within `CORE_SIZE_RANGE`, the rows times the square of the core's size are limited to this."""

MIN_NOTED_OUTER_FRACTION = 0.2


class DiagonalSums(NamedTuple):
    """The diagonal of the expected information for each output, and the ``totals`` of `Inference`."""

    information: Array
    totals: Array


def _sum_diagonal_terms(operator: CodedOperator, point: LikelihoodPoint, has_exposure: bool) -> DiagonalSums | None:
    total: DiagonalSums | None = None
    for chunk in iterate_chunks(operator, point):
        curvatures = point.data_fit.loss.compute_hessian_diagonal(get_expected_curvatures(chunk, point))
        metric = build_unit_metric(operator.feature_count)
        information = operator.compute_gram_diagonal(chunk.rows, chunk.weight[:, None] * curvatures, metric)
        weights = compute_total_weights(operator, point, chunk, has_exposure)
        feature_sums = operator.sum_cells(chunk.rows, weights)[:, operator.basis.cell_by_feature]
        sums = DiagonalSums(information[:, :-1], np.column_stack([feature_sums, weights.sum(axis=0)]))
        total = merge_results(total, sums)
    return total


def attach_additive_inference(
    source: BlockSource, settings: Settings, encoder: TableEncoder, fit: FitResult
) -> FitResult:
    """Return the additive ``fit`` of ``source`` with its `Inference`."""
    assert fit.additive is not None
    if not check_is_at_optimum(fit):
        return fit
    with open_executor(source, settings, len(fit.coef)) as executor:
        inference = _Posterior(executor, settings, encoder, fit, fit.additive).compute_inference()
        return dataclasses.replace(fit, inference=inference, rounds=executor.round_count)


class _Posterior:
    """The Laplace approximation at ``fit``. Constructing it takes a pass, which selects the core."""

    def __init__(
        self, executor: Executor, settings: Settings, encoder: TableEncoder, fit: FitResult, additive: AdditiveFit
    ) -> None:
        self.executor = executor
        self.settings = settings
        self.encoder = encoder
        self.fit = fit
        self.additive = additive
        self.units = units = DevianceUnits.from_fit(fit)
        self.params = np.column_stack([to_solver_fit(fit).coef, fit.intercept])
        # The search scaled the penalties by this dispersion, so they are the priors only under it.
        loss_unit = fit.objective_spec.target_transform.unit**2
        self.dispersion = additive.dispersion * loss_unit * units.deviance_per_loss / (2 * fit.row_count)
        self.point = units.build_point(Design.from_feature_count(self.params.shape[1] - 1), self.params, settings)
        has_exposure = bool(encoder.outcome.exposure)
        sums = TermExecutor(executor, additive.basis).map_reduce(_sum_diagonal_terms, self.point, has_exposure)
        assert sums is not None  # a fit has rows
        self.totals = sums.totals
        precisions = sums.information + units.strengths[:-1]
        self.edf = sums.information / precisions
        self.variances = self.dispersion / precisions
        self.columns = self._select_core()
        self.is_outer = np.ones(additive.basis.parameter_count, bool)
        self.is_outer[self.columns] = False

    def _select_core(self) -> Array:
        """Return the parameters of the most degrees of freedom, as many as the work and the memory budget allow."""
        size = np.clip(math.sqrt(CORE_WORK / self.fit.row_count), *CORE_SIZE_RANGE)
        size = min(size, math.sqrt(get_memory_budget(self.settings) / (8 * MATRICES_IN_BUDGET)))
        # Rounding keeps the choice among equal parameters independent of how the rows are split.
        edf = self.edf.max(axis=0).round(6)
        count = min(int(size / len(self.params)), np.count_nonzero(edf >= MIN_CORE_EDF))
        return np.sort(np.argsort(-edf, kind="stable")[:count]).astype(np.int64)

    def compute_inference(self) -> Inference:
        """Return the covariance, in two to four more passes."""
        basis = self.additive.basis
        core_indices = np.append(self.columns, -1)
        selection = CoreSelection(basis, self.columns, self.params * np.append(self.is_outer, False))
        executor = CoreExecutor(self.executor, selection)
        likelihood = PenalizedLikelihood(executor, self.units.strengths[core_indices], self.units.total_weight, 1.0)
        design = Design.from_feature_count(len(self.columns))
        point = self.units.build_point(design, self.params[:, core_indices], self.settings)
        iterate = likelihood.evaluate_at(point, is_expected=True)
        factor = factorize_matrix(iterate.hessian).factor
        contrast_count = len(point.params)
        request = build_request(executor, point, self.fit, self.encoder, self.settings)._replace(
            has_exposure=False,
            dispersion=self.dispersion,
            min_parameter_count=float(self.additive.edf.sum()) * contrast_count / len(self.params) + contrast_count,
        )
        status = np.full((contrast_count, basis.feature_count + 1), Status.ESTIMATED, np.int8)
        diagnosis = Diagnosis(status, np.zeros((0, *point.params.shape)), self._describe_approximations())
        inference = compute_inference(likelihood, point, iterate.value, factor, diagnosis, request)
        tests = self._test_terms(likelihood, iterate, factor, inference)
        core = Core(basis, self.columns, self._compute_outer_variances(), tests)
        is_conditional = self.additive.has_selected_pairs
        return dataclasses.replace(inference, is_conditional=is_conditional, totals=self.totals, core=core)

    def _describe_approximations(self) -> list[str]:
        notes = []
        outer_fraction = self.edf[:, self.is_outer].sum() / max(self.edf.sum(), 1.0)
        if outer_fraction >= MIN_NOTED_OUTER_FRACTION:
            notes.append(
                f"The covariance is approximate: all but {len(self.columns):,} parameters count as independent, "
                f"and they hold {outer_fraction:.0%} of the degrees of freedom."
            )
        if self.fit.objective_spec.penalty.has_bounds:
            notes.append("The intervals and tests ignore the monotonic constraints.")
        return notes

    def _compute_outer_variances(self) -> Array:
        """Return the field of that name in `Core`."""
        basis = self.additive.basis
        level_parameters = [
            table.parameter_indices
            for term, table in zip(self.encoder.terms, basis.tables, strict=True)
            if isinstance(term, OneHotTerm)
        ]
        # The levels of a category share one strength.
        unseen = [self.dispersion / self.units.strengths[indices].min(initial=np.inf) for indices in level_parameters]
        variances = basis.to_features(self.variances * self.is_outer, squared=True)
        return np.hstack([variances, np.tile(unseen, (len(variances), 1))])

    def _test_terms(
        self, likelihood: PenalizedLikelihood, iterate: Iterate, factor: Array, inference: Inference
    ) -> Array:
        """Return the ``tests`` of `Core`. A pair that the data selected has no valid p-value."""
        point = iterate.point
        order = point.design.parameter_indices
        # One Newton step removes the solver's error, which the statistic of a nearly removed term would magnify.
        params = point.params[:, order].ravel() - factor @ (iterate.gradient @ factor)
        posterior_root = factor * math.sqrt(inference.dispersion)
        covariance_root = inference.factor[:, :, order].reshape(len(inference.factor), len(params)).T
        precision = likelihood.build_penalty_matrix(point) / inference.dispersion
        table_indices = self.additive.basis.table_by_parameter
        core_tables = np.tile(np.append(-1, table_indices[self.columns]), len(point.params))
        tests = []
        for index in range(len(self.encoder.terms)):
            mask = core_tables == index
            form = build_core_form(params[mask], posterior_root[mask], covariance_root[mask], precision[mask][:, mask])
            outer = np.flatnonzero(self.is_outer & (table_indices == index))
            statistic = float((np.square(self.params[:, outer]) / self.variances[:, outer]).sum())
            form = form.append_form(QuadraticForm(statistic, self.edf[:, outer].ravel()))
            tests.append(compute_test(form, inference.degrees_of_freedom))
        table = np.reshape(tests, (-1, 3)).T
        main_terms = [term for term in self.encoder.terms if not isinstance(term, PairTerm)]
        table[2, len(main_terms) + len(resolve_pairs(self.settings.interactions, main_terms)) :] = np.nan
        return table
