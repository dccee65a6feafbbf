"""The maps between a regression's scores and its target: inverse links, and the option ``target_transform``."""

from typing import Literal

import numpy as np

from schuss.errors import DataError, OptionError, format_option
from schuss.formulas.formula import Array
from schuss.formulas.loss_base import Link, Loss

TargetFunction = Literal["log", "log1p"]

ModelLink = Literal[Link, "log_target", "log1p_target"]
"""How a model's score becomes a prediction: by its loss's link, or by inverting its ``target_transform``."""


def get_model_link(link: Link, function: TargetFunction | None) -> ModelLink:
    """Return the link of a model whose loss has ``link``, and whose targets were transformed by ``function``."""
    if function is None:
        return link
    return "log_target" if function == "log" else "log1p_target"


def check_target_function(loss: Loss, function: TargetFunction | None) -> None:
    """Raise `OptionError` if there is a ``function``, and ``loss`` has a link of its own."""
    if function is not None and loss.link != "identity":
        raise OptionError(
            f"{format_option('target_transform', function)} needs a regression loss with the identity link, such as "
            f"'mse', 'huber' or 'quantile', not {loss.name!r}."
        )


def apply_target_function(target: Array, function: TargetFunction | None) -> Array:
    """Return ``function`` of a host or device array. Raise `DataError` for a value outside its domain."""
    if function is None or not len(target):
        return target
    lower_bound = 0 if function == "log" else -1
    if (minimum := float(target.min())) <= lower_bound:
        remedy = format_option("target_transform", "log1p") if minimum == 0 else "the target untransformed"
        raise DataError(
            f"{format_option('target_transform', function)} needs targets above {lower_bound}, "
            f"but one is {minimum:g}. Use {remedy}."
        )
    transformed: Array = np.log(target) if function == "log" else np.log1p(target)
    return transformed


def apply_inverse_link(scores: Array, link: str) -> Array:
    """Return a regression's predictions for ``scores``, given its `ModelLink`.

    >>> apply_inverse_link(np.zeros(1), "log1p_target"), apply_inverse_link(np.zeros(1), "proportion")
    (array([0.]), array([0.5]))
    """
    predictions = scores
    if link in ("log", "log_target"):
        predictions = np.exp(scores)
    elif link == "log1p_target":
        predictions = np.expm1(scores)
    elif link == "proportion":
        with np.errstate(over="ignore"):
            predictions = 1 / (1 + np.exp(-scores))
    return predictions
