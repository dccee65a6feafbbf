"""Refuse, before any fitting, the options and sizes for which there is no valid covariance."""

import warnings
from collections.abc import Mapping

from schuss.data.block_store import get_memory_budget
from schuss.errors import DataWarning, OptionError, ResourceError, format_option
from schuss.formulas.losses import Loss
from schuss.options import Settings

LIKELIHOOD_LOSSES = ("mse", "squared_error", "log_loss", "binomial", "poisson", "negative_binomial", "gamma", "tweedie")

MAX_COEFFICIENTS = 5000
"""The covariance of this many takes 200 MB in a model file, and seconds for each factorization."""

MATRICES_IN_BUDGET = 16
"""The matrices of the coefficients that the threads and the factorization hold at once."""


def resolve_inference_settings(settings: Settings) -> Settings:
    """Return ``settings`` with the defaults that ``covariance`` implies, or raise `OptionError` if it cannot apply."""
    if settings.covariance is None:
        if settings.reference_levels is not None:
            raise OptionError(
                f"{format_option('reference_levels')} needs {format_option('covariance')}, such as 'HC1'."
            )
        return settings
    if reason := _find_obstacle(settings):
        raise OptionError(f"{format_option('covariance', settings.covariance)} {reason}")
    if settings.model == "linear" and isinstance(settings.alpha, str) and settings.alpha == "auto":
        return settings.replace(alpha=0.0)
    return settings


def _find_obstacle(settings: Settings) -> str | None:
    """Return the rest of the sentence that says why ``settings.covariance`` is refused, or None."""
    if settings.model == "mlp":
        return f"is not available for {format_option('model', 'mlp')}, whose weights are not identified."
    if (loss_name := _find_unsupported_loss(settings.loss)) is not None:
        return f"has no valid errors for the loss {loss_name!r}. It needs one of: {', '.join(LIKELIHOOD_LOSSES)}."
    if settings.l1_ratio:
        return (
            f"has no valid errors under the L1 penalty of {format_option('l1_ratio', settings.l1_ratio)}, "
            f"which selects columns. Use {format_option('l1_ratio', 0)}."
        )
    if settings.reference_levels is not None and settings.model == "additive":
        return f"takes no {format_option('reference_levels')} in an additive model, whose terms are centered."
    if settings.monotonic and settings.model == "linear":
        return f"has no valid errors under the sign bounds of {format_option('monotonic')}. Leave one of them out."
    if not (isinstance(settings.optimizer, str) and settings.optimizer == "auto") or settings.learning_rate != "auto":
        names = f"{format_option('optimizer')} and {format_option('learning_rate')}"
        return f"needs the exact optimum, which a first-order optimizer does not reach. Leave out {names}."
    if settings.patience is not None:
        return f"needs the exact optimum, but {format_option('patience')} stops early. Leave one of them out."
    if settings.covariance == "clustered" and settings.groups is None:
        return f"needs {format_option('groups')}: the column that identifies each row's cluster."
    if settings.covariance == "classical" and settings.class_weight is not None:
        return f"is not valid under {format_option('class_weight')}. Use {format_option('covariance', 'HC1')}."
    if settings.covariance == "classical" and settings.loss == "quasibinomial":
        return f"takes the binomial dispersion as 1. For overdispersion use {format_option('covariance', 'HC1')}."
    return None


def _find_unsupported_loss(loss: object) -> str | None:
    """Return the name of the option ``loss`` unless that is "auto" or a built-in likelihood."""
    if isinstance(loss, Loss):
        return None if loss.is_built_in() and loss.name in LIKELIHOOD_LOSSES else loss.name
    if loss == "auto":
        return None
    name: str = Loss.get_registered_class(loss, "loss").name
    return None if name in LIKELIHOOD_LOSSES else name


def check_coefficient_count(coefficient_count: int, settings: Settings) -> None:
    """Raise an error if the covariance of ``coefficient_count`` is past the limit, or past the memory budget."""
    remedy = f"Leave out free text and categories of many levels with {format_option('ignore')}"
    if coefficient_count > MAX_COEFFICIENTS:
        raise OptionError(
            f"{format_option('covariance')} is limited to {MAX_COEFFICIENTS:,} coefficients, "
            f"but this model has {coefficient_count:,}. {remedy}."
        )
    required_bytes = MATRICES_IN_BUDGET * 8 * coefficient_count**2
    if required_bytes > (budget := get_memory_budget(settings)):
        raise ResourceError(
            f"{format_option('covariance')} needs {required_bytes / 1e6:,.1f} MB "
            f"for {coefficient_count:,} coefficients, but the budget is {budget / 1e6:,.1f} MB. "
            f"{remedy}, or raise {format_option('memory')}."
        )


def check_update_options(options: Mapping[str, object], has_inference: bool) -> None:
    """Raise `OptionError` if an update asks for a covariance, which needs all the rows. Warn if it discards one."""
    for name in ("covariance", "reference_levels"):
        if options.get(name) is not None:
            raise OptionError(f"An update cannot take {format_option(name)}. Train a new model on all the rows.")
    if has_inference:
        message = "An update discards the model's standard errors. To keep them, train a new model on all the rows."
        warnings.warn(message, DataWarning, stacklevel=3)
