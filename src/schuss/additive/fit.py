"""Fit or update an additive model, as a linear model on the columns of its basis."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from schuss.additive.basis import build_term_basis
from schuss.additive.design import Design
from schuss.additive.result import AdditiveFit, to_solver_fit
from schuss.additive.search import SearchState, TermSearch
from schuss.additive.strengths import DispersionRule, StrengthEstimator
from schuss.additive.summaries import TermSums, compute_feature_variances, summarize_terms
from schuss.backends.executor import Executor
from schuss.backends.term_executor import TermExecutor
from schuss.data.blocks import Array, BlockSource
from schuss.data.term_basis import TermBasis
from schuss.features.constraints import resolve_term_signs
from schuss.features.encoder import Encoder
from schuss.features.table_encoder import TableEncoder
from schuss.features.terms.pair import is_automatic, resolve_pairs
from schuss.options import Settings
from schuss.problem.problem import Problem
from schuss.solvers.state import EpochRecord
from schuss.training.checkpoint import Checkpoint
from schuss.training.dispersion import should_estimate_dispersion
from schuss.training.fit import fit_linear_model
from schuss.training.hyperparameters import Estimates
from schuss.training.progress import open_progress_bar
from schuss.training.result import FitResult
from schuss.training.update import build_update_state

MIN_CHI_SQUARE = 25.0
MAX_EFFECT = 3.0
"""An update widens a prior to an effect of the new rows that has this statistic, but to at most this deviation."""


def fit_additive_model(
    source: BlockSource,
    settings: Settings,
    encoder: Encoder,
    *,
    validation: BlockSource | None,
    previous: FitResult | None = None,
) -> tuple[TableEncoder, FitResult]:
    """Return ``encoder`` with the pairs of the model, and the fit. With ``previous``, the terms stay."""
    assert isinstance(encoder, TableEncoder)
    expansion = FirstFit(encoder, settings) if previous is None else Update(encoder, previous)
    if (callback := settings.callback) is not None:
        settings = dataclasses.replace(
            settings, callback=lambda record: callback(_convert_record(record, expansion.basis))
        )
    solver_fit = expansion.solver_fit if isinstance(expansion, Update) else None
    fit = fit_linear_model(
        source, settings, encoder.classes, validation=validation, previous=solver_fit, expansion=expansion
    )
    if isinstance(expansion, FirstFit):
        encoder = dataclasses.replace(encoder, terms=expansion.design.terms)
    return encoder, fit


def _convert_record(record: dict[str, Any], basis: TermBasis) -> dict[str, Any]:
    """Return a callback's ``record`` with the coefficients of the encoder's features."""
    coef = basis.to_features(np.atleast_2d(record["coef"]))
    return record | {"coef": coef[0] if len(coef) == 1 else coef}


def _summarize_fit(problem: Problem, fit: FitResult) -> TermSums:
    sums = problem.executor.map_reduce(summarize_terms, problem.objective.target_transform, fit.coef)
    assert sums is not None  # a problem has rows
    return sums


class FirstFit:
    """The `FeatureExpansion` that searches for the pairs and strengths."""

    estimator: StrengthEstimator

    def __init__(self, encoder: TableEncoder, settings: Settings) -> None:
        self.settings = settings
        self.design = Design.from_terms(encoder.terms, resolve_term_signs(encoder, settings))
        self.named_pairs = resolve_pairs(settings.interactions, encoder.terms)

    @property
    def basis(self) -> TermBasis:
        return self.design.basis

    def wrap_executor(self, stored: Executor) -> Executor:
        return TermExecutor(stored, self.basis)

    def select_features(self, problem: Problem, checkpoint: Checkpoint | None) -> tuple[Problem, Estimates]:
        settings = self.settings
        assert isinstance(problem.executor, TermExecutor)
        estimates_dispersion = should_estimate_dispersion(settings)
        rule = DispersionRule.from_problem(
            problem, is_frequency=settings.weight_type == "frequency", estimates_negative_binomial=estimates_dispersion
        )
        update_counts = itertools.count(1)
        with open_progress_bar(settings.progress, 0, None) as report_progress:
            search = TermSearch(
                stored=problem.executor.stored,
                base_problem=problem,
                design=self.design,
                named_pairs=self.named_pairs,
                selects_pairs=is_automatic(settings.interactions),
                rule=rule,
                seed=int(settings.seed),
                report=lambda loss: report_progress(EpochRecord(next(update_counts), 0, 0, 0.0, loss, 1.0)),
            )
            saved_arrays = checkpoint.load_search() if checkpoint else None
            state = SearchState.from_arrays(saved_arrays) if saved_arrays else search.initialize_state()
            while not state.is_finished:
                state, self.estimator = search.run_stage(state)
                if checkpoint:
                    checkpoint.save_search(state.to_arrays())
            if checkpoint:  # a resumed run has only the state, so every run with a checkpoint continues from that
                self.estimator = search.build_estimator(state)
        self.design = search.design
        return self.estimator.problem, Estimates(("alpha", "dispersion")[: 1 + estimates_dispersion], state.params)

    def convert_result(self, problem: Problem, fit: FitResult) -> FitResult:
        basis = self.basis
        sums = _summarize_fit(problem, fit)
        feature_means = sums.feature_sums / problem.total_weight
        posterior = self.estimator.compute_posterior()
        dispersion = self.estimator.variances.dispersion
        variances = compute_feature_variances(basis, posterior, feature_means) * dispersion / problem.total_weight
        additive = AdditiveFit(
            basis=basis,
            edf=self.estimator.model.sum_by_term(posterior.edf),
            importance=sums.importance,
            weight=feature_means,
            standard_error=np.sqrt(variances.clip(0)) * problem.objective.target_transform.unit,
            dispersion=dispersion,
            has_selected_pairs=len(self.design.pairs) > len(self.named_pairs),
        )
        return dataclasses.replace(fit, coef=basis.to_features(fit.coef), additive=additive)


class Update:
    """The `FeatureExpansion` that keeps the bases of ``previous``. A new level gets the penalty of its term."""

    def __init__(self, encoder: TableEncoder, previous: FitResult) -> None:
        assert previous.additive is not None
        self.additive = previous.additive
        old_basis = self.additive.basis
        self.basis = build_term_basis(encoder.terms, [table.matrices for table in old_basis.tables])
        objective = previous.objective_spec.pad_features(self.basis.parameter_count)
        factors = objective.penalty_factors
        assert factors is not None
        for old_table, table in zip(old_basis.tables, self.basis.tables, strict=True):
            if old_count := len(old_table.parameter_indices):
                factors[table.parameter_indices[old_count:]] = factors[old_table.parameter_indices[0]]
        self.solver_fit = dataclasses.replace(to_solver_fit(previous), objective_spec=objective)

    def wrap_executor(self, stored: Executor) -> Executor:
        return TermExecutor(stored, self.basis)

    def select_features(self, problem: Problem, checkpoint: Checkpoint | None) -> tuple[Problem, Estimates | None]:
        """Weaken the penalty of the mean loss as the rows grow, so that the prior stays the same."""
        assert self.solver_fit.column_summary is not None
        alpha = 1 / (self.solver_fit.column_summary.weight + problem.total_weight)
        return problem.with_objective(alpha=alpha, penalty_factors=self._widen_priors(problem)), None

    def _widen_priors(self, problem: Problem) -> Array:
        """Return the penalty factors, lowered for each effect of one column that the new rows clearly show.

        Otherwise a term that the first rows shrank to 0 could never be learned.
        """
        fit = self.solver_fit
        factors = problem.objective.penalty_factors
        assert factors is not None
        assert fit.curvature is not None
        assert fit.column_summary is not None
        params = build_update_state(fit, problem).params
        scores = np.abs(problem.compute_value_and_gradient(params).gradient[:, :-1]) * problem.total_weight
        statistics = problem.feature_statistics
        curvatures = fit.curvature.estimate_curvature(problem.loss, fit.column_summary.weight)[:, None]
        precisions = curvatures * (statistics.variance + statistics.mean**2) * problem.total_weight + 1e-300
        # As in Bernstein's inequality, adding the score to its variance keeps a few rare events from being evidence.
        has_evidence = scores**2 > MIN_CHI_SQUARE * self.additive.dispersion * (precisions + scores)
        is_single = np.array([len(table.margins) < 2 for table in self.basis.tables])[self.basis.table_by_parameter]
        effects = (np.minimum(scores / precisions, MAX_EFFECT) * has_evidence).max(axis=0) * is_single
        widened: Array = np.minimum(factors, self.additive.dispersion / (effects**2 + 1e-300))
        return widened

    def convert_result(self, problem: Problem, fit: FitResult) -> FitResult:
        """The importance over the earlier rows is taken as unchanged."""
        assert fit.column_summary is not None
        old = self.additive
        sums = _summarize_fit(problem, fit)
        new_fraction = problem.total_weight / fit.column_summary.weight
        old_means = np.pad(old.weight, (0, self.basis.feature_count - len(old.weight)))
        additive = dataclasses.replace(
            old,
            basis=self.basis,
            importance=np.sqrt((1 - new_fraction) * old.importance**2 + new_fraction * sums.importance**2),
            weight=(1 - new_fraction) * old_means + sums.feature_sums / fit.column_summary.weight,
            standard_error=None,
        )
        return dataclasses.replace(fit, coef=self.basis.to_features(fit.coef), additive=additive)
