"""Fit a linear model with a covariance: fix the reference levels, solve, refine the solution, and sum the rows."""

import dataclasses
import numbers
import warnings
from typing import NamedTuple, Self

import numpy as np

from schuss.backends.executor import Executor
from schuss.backends.queries import DataFit
from schuss.backends.selection import open_executor
from schuss.data.block_store import get_memory_budget
from schuss.data.blocks import Array, BlockSource
from schuss.data.device import get_device
from schuss.errors import ConvergenceWarning, DataWarning, OptionError, format_option
from schuss.features.constraints import resolve_constraints
from schuss.features.encoder import Encoder
from schuss.formulas.losses import MeanSquaredError, NegativeBinomial, SquaredError
from schuss.inference.covariance import CovarianceRequest, compute_inference
from schuss.inference.diagnostics import classify_coefficients
from schuss.inference.eligibility import check_coefficient_count
from schuss.inference.identification import factorize_matrix
from schuss.inference.passes.design import Design
from schuss.inference.passes.likelihoods import has_canonical_link
from schuss.inference.passes.row_sums import LikelihoodPoint, QueryRunner, count_observations
from schuss.inference.reference_levels import build_reference_mask
from schuss.inference.refinement import Optimum, PenalizedLikelihood, find_optimum
from schuss.inference.result import Inference, Status
from schuss.options import Settings
from schuss.problem.statistics import FeatureStatistics, summarize_features
from schuss.solvers.convergence import MIN_DENOMINATOR, NEWTON_DECREMENT, PERFECT_FIT_FRACTION, Certificate, StopReason
from schuss.solvers.state import TrainingState
from schuss.training.fit import count_outputs, fit_linear_model
from schuss.training.result import FitResult
from schuss.training.run import PACKAGE_PREFIX

START_TOL = 1e-4


def fit_with_inference(
    source: BlockSource, settings: Settings, encoder: Encoder, *, validation: BlockSource | None
) -> FitResult:
    """Fit a linear model with reference levels to its exact optimum, and return it with its `Inference`."""
    output_count = count_outputs(encoder.classes)
    check_coefficient_count(output_count * (encoder.feature_count + 1), settings)
    if settings.cluster is None and source.is_resident and get_device(source.load_block(0).X):
        raise OptionError(f"{format_option('covariance')} is computed on the CPU. Pass the data as host arrays.")
    reference_mask = build_reference_mask(encoder, settings)
    fit = fit_linear_model(
        source,
        _relax_tolerance(settings),
        encoder.classes,
        validation=validation,
        get_feature_names=lambda: encoder.feature_names,
        constraints=resolve_constraints(encoder, settings),
        frozen=reference_mask,
        is_start=True,
    )
    if not check_is_at_optimum(fit):
        return fit
    with open_executor(source, dataclasses.replace(settings, device="cpu"), output_count) as executor:
        fit = _attach_inference(executor, fit, encoder, settings, reference_mask)
    assert fit.inference is not None
    _report_missing_estimates(fit.inference)
    return fit


def _relax_tolerance(settings: Settings) -> Settings:
    """Return the solver's settings. It only supplies a start, unless it also selects ``alpha`` or a dispersion."""
    is_start = isinstance(settings.alpha, numbers.Real) and settings.loss != NegativeBinomial.name
    return dataclasses.replace(settings, tol=START_TOL) if is_start and settings.tol == "auto" else settings


def check_is_at_optimum(fit: FitResult) -> bool:
    """Return False, with a warning, if the user stopped the training."""
    if fit.state.is_stopped_by_user:
        _warn("Training was stopped before the optimum, so the model has no standard errors.", ConvergenceWarning)
    return not fit.state.is_stopped_by_user


class DevianceUnits(NamedTuple):
    """A fit's objective as half the summed deviance in the user's units, plus ``sum(strengths * params^2) / 2``."""

    data_fit: DataFit
    total_weight: float
    deviance_per_loss: float
    strengths: Array

    @classmethod
    def from_fit(cls, fit: FitResult) -> Self:
        assert fit.loss is not None
        objective = fit.objective_spec
        target_transform = objective.target_transform._replace(center=0.0, unit=1.0, weight_unit=1.0)
        # The loss mse is the deviance. Every other one is half of it.
        is_doubled = isinstance(fit.loss, MeanSquaredError)
        data_fit = DataFit(SquaredError() if is_doubled else fit.loss, target_transform)
        total_weight = fit.row_count * objective.target_transform.weight_unit
        deviance_per_loss = total_weight * (1 if is_doubled else 2)
        return cls(data_fit, total_weight, deviance_per_loss, objective.penalty.l2 * deviance_per_loss / 2)

    def build_point(self, design: Design, params: Array, settings: Settings) -> LikelihoodPoint:
        """Return the point of ``params``, which has a row for each output."""
        contrasts = params[1:] - params[0] if self.data_fit.is_multinomial else params
        return LikelihoodPoint(self.data_fit, design, contrasts, is_frequency=settings.weight_type == "frequency")


def build_request(
    executor: QueryRunner, point: LikelihoodPoint, fit: FitResult, encoder: Encoder, settings: Settings
) -> CovarianceRequest:
    """Return the request for ``settings.covariance``. Under frequency weights, this takes a pass."""
    assert settings.covariance is not None
    deviance_per_loss = DevianceUnits.from_fit(fit).deviance_per_loss
    return CovarianceRequest(
        kind=settings.covariance,
        row_count=fit.row_count,
        observation_count=executor.map_reduce(count_observations, point) if point.is_frequency else fit.row_count,
        has_exposure=bool(encoder.outcome.exposure),
        null_deviance=None if fit.null_loss is None else float(fit.null_loss * deviance_per_loss),
        estimated_parameter_count=int("dispersion" in fit.estimated_options),
        memory_budget=get_memory_budget(settings),
    )


def _attach_inference(
    executor: Executor, fit: FitResult, encoder: Encoder, settings: Settings, reference_mask: Array
) -> FitResult:
    """Return ``fit`` with its coefficients refined on the rows of ``executor``, and with its `Inference`."""
    units = DevianceUnits.from_fit(fit)
    if settings.standardize and fit.column_summary is not None:
        statistics = FeatureStatistics(fit.column_summary)
    else:  # the solver's statistics may come from a subsample
        statistics = summarize_features(executor, units.data_fit.target_transform)
    design = Design.from_statistics(statistics, reference_mask, fit.objective_spec.fit_intercept)
    start = units.build_point(design, np.column_stack([fit.coef * ~reference_mask, fit.intercept]), settings)
    likelihood = PenalizedLikelihood(executor, units.strengths, units.total_weight, _estimate_mean_curvature(fit))
    optimum = find_optimum(likelihood, start)
    point = optimum.point
    factor = optimum.factorization.factor
    if not has_canonical_link(point.data_fit.loss):
        factor = factorize_matrix(likelihood.evaluate_at(point, is_expected=True).hessian).factor
    diagnosis = classify_coefficients(optimum, encoder.feature_names)
    request = build_request(executor, point, fit, encoder, settings)
    inference = compute_inference(likelihood, point, optimum.value, factor, diagnosis, request)
    refined = _replace_solution(fit, point.evaluation_point.params, inference.deviance / units.deviance_per_loss)
    _record_outcome(refined.state, optimum, inference)
    return dataclasses.replace(refined, inference=inference, rounds=executor.round_count)


def _estimate_mean_curvature(fit: FitResult) -> float:
    """Return the order of magnitude of a row's curvature, which under a log link depends on the target's unit."""
    if fit.link != "log" or fit.curvature is None or fit.column_summary is None:
        return 1.0
    return float(fit.curvature.sums[0, 0] / fit.column_summary.weight) or 1.0


def _replace_solution(fit: FitResult, params: Array, mean_loss: float) -> FitResult:
    """Return ``fit`` at ``params``, which are in user units, where its loss is ``mean_loss``."""
    assert fit.loss is not None
    objective = fit.objective_spec
    if len(params) > 1 and objective.alpha:
        params = params - params.mean(axis=0)  # the equivalent parameters of least penalty
    coef = params[:, :-1].copy()
    intercept = params[:, -1].copy()
    state = fit.state.copy()
    state.params = objective.transform.from_user_units(coef, intercept)
    loss_unit = objective.target_transform.unit**fit.loss.degree
    return dataclasses.replace(
        fit,
        coef=coef,
        intercept=intercept,
        state=state,
        objective=mean_loss / loss_unit + objective.penalty.compute_value(state.params),
        mean_loss=mean_loss,
        explained=1 - mean_loss / fit.null_loss if fit.null_loss else None,
    )


def _record_outcome(state: TrainingState, optimum: Optimum, inference: Inference) -> None:
    """Replace the solver's certificate and stop reason in ``state`` by those of ``optimum``."""
    floor = PERFECT_FIT_FRACTION * (inference.null_deviance or 0.0) / 2
    state.converged = not (inference.status == Status.INFINITE).any()
    if state.converged:
        gap = optimum.gap / max(optimum.value, floor, MIN_DENOMINATOR)
        state.set_certificate(Certificate(gap, NEWTON_DECREMENT))
        state.stop(StopReason.CONVERGED, "Newton's method reached the minimum")
    else:
        state.set_certificate(None)
        state.stop(StopReason.UNBOUNDED, "some coefficients have no finite estimate")


def _report_missing_estimates(inference: Inference) -> None:
    """Warn of collinear features, and of infinite estimates."""
    if notes := [note for note in inference.notes if note.startswith("No estimate")]:
        _warn(" ".join(notes), DataWarning)
    for note in inference.notes:
        if note.startswith("No finite"):
            remedy = f"For finite estimates, merge rare levels or give {format_option('alpha')} a positive value."
            _warn(f"{note} {remedy}", ConvergenceWarning)


def _warn(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, skip_file_prefixes=(PACKAGE_PREFIX,))
