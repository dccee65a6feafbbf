"""Build a `Problem` from the options: the class weights, the loss, the standardization and the penalty."""

import math
from collections.abc import Mapping

import numpy as np

from schuss.backends.executor import Executor
from schuss.backends.queries import Holdout, TargetTransform
from schuss.backends.summaries import TargetSummary
from schuss.data.blocks import Array
from schuss.errors import DataError, OptionError, format_option, format_suggestion
from schuss.features.constraints import FeatureConstraints
from schuss.formulas.links import check_target_function
from schuss.formulas.loss_selection import select_loss
from schuss.formulas.losses import Loss
from schuss.options import Settings
from schuss.problem.default_alpha import choose_default_alpha
from schuss.problem.objective import Objective
from schuss.problem.problem import Problem
from schuss.problem.statistics import create_identity_scaling, summarize_features, summarize_targets
from schuss.problem.target_sample import compute_target_dispersion


def build_problem(
    executor: Executor,
    settings: Settings,
    classes: Array | None,
    holdouts: tuple[Holdout, ...],
    clip_range: tuple[float, float] | None = None,
    *,
    constraints: FeatureConstraints | None = None,
) -> Problem:
    """Return the problem that ``settings`` describe, on the rows that ``holdouts`` leave.

    ``classes`` is None for regression. ``clip_range`` bounds the target minus its offset; see
    `schuss.problem.outliers`.
    """
    target_transform = TargetTransform(0 if classes is None else len(classes), holdouts=holdouts)
    if settings.target_transform is not None:
        check_target_function(select_loss(settings, classes is not None), settings.target_transform)
        target_transform = target_transform._replace(function=settings.target_transform)
    if settings.class_weight is not None:
        class_weights = _compute_class_weights(settings.class_weight, classes, executor, target_transform)
        target_transform = target_transform._replace(class_weights=class_weights)
    targets = summarize_targets(executor, target_transform)
    target_std = _compute_target_std(targets)

    loss = select_loss(settings, classes is not None, target_std)
    _check_exposure(settings, loss)
    check_targets(loss, targets.min_target, targets.max_target)
    dispersion = None
    if hasattr(loss, "epsilon") and settings.epsilon is None and settings.defaults_version >= 2:
        dispersion = compute_target_dispersion(executor, target_transform, targets.row_count, exact=True)
    epsilon_scale = dispersion.scale if dispersion and dispersion.scale else target_std

    if clip_range is not None:
        target_transform = target_transform._replace(clip_range=clip_range)
        targets = summarize_targets(executor, target_transform)
        # A numeric alpha is defined for the standard deviation of the unclipped targets.
        if isinstance(settings.alpha, str):
            target_std = _compute_target_std(targets)
    target_transform = _normalize_weights(target_transform, targets)
    if loss.link == "identity":
        if settings.standardize:
            target_transform = _standardize_targets(target_transform, targets, target_std, settings.fit_intercept)
        # The loss's epsilon is in the unit of the transformed targets, which is only known now.
        loss = select_loss(settings, False, epsilon_scale, target_transform.unit)

    problem = _assemble_problem(executor, settings, loss, target_transform, targets)
    if constraints is not None:
        problem = problem.with_objective(penalty_factors=constraints.penalty_factors, signs=constraints.signs)
    if dispersion is not None:
        problem.target_dispersion = dispersion
    return problem


def check_targets(loss: Loss, min_target: float, max_target: float) -> None:
    """Raise `DataError` if the range of the targets is outside the domain of ``loss``."""
    requirement = loss.check_targets(min_target, max_target)
    if requirement:
        raise DataError(
            f"The {loss.name} loss needs targets that are {requirement}; "
            f"these range from {min_target:g} to {max_target:g}."
        )


def _assemble_problem(
    executor: Executor, settings: Settings, loss: Loss, target_transform: TargetTransform, targets: TargetSummary
) -> Problem:
    """Choose ``alpha`` and the feature scaling, and return the problem. ``targets`` is in stored units."""
    alpha = settings.alpha
    if not isinstance(alpha, (int, float, np.number)):
        alpha = choose_default_alpha(executor, settings, loss, target_transform, targets)
    fit_intercept = bool(settings.fit_intercept)
    if settings.standardize:
        statistics = summarize_features(executor, target_transform)
        scaling = statistics.compute_scaling(fit_intercept)
    else:
        statistics = None
        scaling = create_identity_scaling(executor.feature_count)
    objective = Objective(target_transform, float(alpha), float(settings.l1_ratio), fit_intercept, *scaling)
    problem = Problem(executor, loss, objective, targets.apply_transform(target_transform))
    if statistics is not None:
        problem.feature_statistics = statistics
    return problem


def _check_exposure(settings: Settings, loss: Loss) -> None:
    """Raise `OptionError` if there is an exposure and ``loss`` is a regression without a log link."""
    if settings.exposure is not None and loss.link in ("identity", "proportion"):
        raise OptionError(
            f"{format_option('exposure')} needs a loss with a log link, such as 'poisson', not {loss.name!r}."
        )


def _compute_target_std(targets: TargetSummary) -> float:
    """Return the weighted standard deviation of the targets. Raise `DataError` if it overflows."""
    std = math.sqrt(targets.moments.scatter / targets.moments.weight)
    if not math.isfinite(std):
        raise DataError("The target holds numbers so large that their squares overflow. Rescale it.")
    return std


def _normalize_weights(target_transform: TargetTransform, targets: TargetSummary) -> TargetTransform:
    """Return ``target_transform`` with the ``weight_unit`` that makes the mean weight 1."""
    if targets.moments.weight == targets.row_count:
        return target_transform
    return target_transform._replace(weight_unit=targets.moments.weight / targets.row_count)


def _standardize_targets(
    target_transform: TargetTransform, targets: TargetSummary, target_std: float, fit_intercept: bool
) -> TargetTransform:
    """Return ``target_transform`` with the center and unit that standardize the targets."""
    mean = targets.moments.mean
    return target_transform._replace(center=mean if fit_intercept else 0.0, unit=target_std or abs(mean) or 1.0)


def _compute_class_weights(
    class_weight: str | Mapping[object, float],
    classes: Array | None,
    executor: Executor,
    target_transform: TargetTransform,
) -> tuple[float, ...]:
    """Return the weight of each class under the option ``class_weight``, which is "balanced" or a mapping."""
    if classes is None:
        raise OptionError(
            f"{format_option('class_weight')} needs a classification loss. "
            f"For a regression, use {format_option('weight')}."
        )
    if not isinstance(class_weight, str):
        return _parse_class_weights(class_weight, classes.tolist())
    totals = summarize_targets(executor, target_transform).class_weights
    weights = totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, np.inf))
    return tuple(weights.tolist())


def _parse_class_weights(class_weight: Mapping[object, float], labels: list[object]) -> tuple[float, ...]:
    """Return the weight of each of ``labels``, 1 by default. A key matches a label by value, or else as a string."""
    option = format_option("class_weight")
    label_strings = [str(label) for label in labels]
    weights = [1.0] * len(labels)
    for label, weight in class_weight.items():
        if label in labels:
            index = labels.index(label)
        elif str(label) in label_strings:
            index = label_strings.index(str(label))
        else:
            raise OptionError(f"{option} names {label!r}, which is not a class. {format_suggestion(label, labels)}")
        if not (isinstance(weight, int | float | np.number) and 0 <= weight < math.inf):
            raise OptionError(f"The {option} of {label!r} must be a number of at least 0, not {weight!r}.")
        weights[index] = float(weight)
    return tuple(weights)
