"""Select and parameterize the loss that the options name."""

from typing import Literal

from schuss.errors import DataError, OptionError, format_option
from schuss.formulas.loss_base import CLASSIFICATION_LINKS
from schuss.formulas.losses import Binomial, Gamma, LogLoss, Loss, Poisson, Tweedie
from schuss.options import Settings

Task = Literal["auto", "classification", "regression"]

TARGET_SCALE_PER_EPSILON = 10
"""The default ``epsilon`` is the target's scale divided by this."""

INITIAL_DISPERSION = 1.0
"""Where the estimation of the negative binomial's ``dispersion`` starts."""


def get_loss_task(loss: object) -> Task:
    """Return the task that a value of the option ``loss`` implies."""
    if isinstance(loss, str) and loss == "auto":
        return "auto"
    loss_type = type(loss) if isinstance(loss, Loss) else Loss.get_registered_class(loss, "loss")
    return "classification" if loss_type.link in CLASSIFICATION_LINKS else "regression"


def _is_count_model(settings: Settings) -> bool:
    """Return whether ``loss="auto"`` means Poisson, because there is an exposure."""
    return settings.exposure is not None and settings.defaults_version >= 2


def infer_task(settings: Settings) -> Task:
    """Return the task that ``settings`` imply, or "auto" if the target decides."""
    task = get_loss_task(settings.loss)
    implies_regression = _is_count_model(settings) or settings.target_transform is not None
    return "regression" if task == "auto" and implies_regression else task


def _get_default_loss_name(settings: Settings, is_classification: bool) -> str:
    """Return the name of the loss that ``loss="auto"`` selects."""
    if is_classification:
        return "log_loss"
    return "poisson" if _is_count_model(settings) else "mse"


def _check_option_applies(settings: Settings, option: str, loss_type: type[Loss]) -> None:
    """Raise `OptionError` if ``option`` differs from its default, and ``loss_type`` has no such parameter."""
    if hasattr(loss_type, option) or getattr(settings, option) == getattr(Settings, option):
        return
    names = ", ".join(name for name, other_type in Loss.registry.items() if hasattr(other_type, option))
    raise OptionError(f"{format_option(option)} has no effect on the loss {loss_type.name!r}. It belongs to: {names}.")


def _select_proportion_loss(loss: str | Loss) -> Loss:
    """Return the counterpart of a classification ``loss`` for a target that holds proportions."""
    if loss != LogLoss.name and type(loss) is not LogLoss:
        raise DataError(
            f"The target is continuous, but the loss {getattr(loss, 'name', loss)!r} is one for classes. "
            f"For proportions use {format_option('loss', 'log_loss')}, or else try {format_option('loss', 'mse')}."
        )
    return Binomial()


def select_loss(
    settings: Settings, is_classification: bool, target_scale: float = 1.0, target_unit: float = 1.0
) -> Loss:
    """Return the loss that ``settings`` name, for targets that are divided by ``target_unit``.

    ``target_scale`` is the dispersion of the targets before that division, which sets the default ``epsilon``.
    """
    if not is_classification and get_loss_task(settings.loss) == "classification":
        return _select_proportion_loss(settings.loss)
    if isinstance(settings.loss, Loss):
        return settings.loss
    name = _get_default_loss_name(settings, is_classification) if settings.loss == "auto" else settings.loss
    loss_type = Loss.get_registered_class(name, "loss")
    epsilon = (target_scale or 1.0) / TARGET_SCALE_PER_EPSILON if settings.epsilon is None else settings.epsilon
    parameters = {"epsilon": epsilon / target_unit, "quantile": settings.quantile, "power": settings.power}
    parameters["dispersion"] = settings.dispersion or INITIAL_DISPERSION
    for option in settings.explicit_options.intersection(parameters):
        _check_option_applies(settings, option, loss_type)
    if loss_type is Tweedie and settings.power in (1, 2):
        return Poisson() if settings.power == 1 else Gamma()
    return loss_type(**{option: float(value) for option, value in parameters.items() if hasattr(loss_type, option)})
