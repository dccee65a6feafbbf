"""Check the options against the model family."""

import numpy as np

from schuss.errors import OptionError, format_option
from schuss.options import Settings

FIRST_ORDER_REASON = "it is fitted by Newton's method"
PENALTY_REASON = "each term's penalty is estimated from the data"

UNSUPPORTED_OPTIONS = {
    **dict.fromkeys(("optimizer", "learning_rate", "batch_size", "average", "initial"), FIRST_ORDER_REASON),
    **dict.fromkeys(("alpha", "l1_ratio", "unpenalized", "standardize"), PENALTY_REASON),
    "fit_intercept": "its terms are centered",
    "device": "it trains on the CPU only",
}
"""The options that an additive model takes only at their defaults, with the reason."""


def check_additive_options(settings: Settings, family: str, *, is_update: bool = False) -> None:
    """Raise `OptionError` for an option that an additive model lacks or, for another ``family``, that only it has."""
    if family != "additive":
        if settings.linear_features is not None:
            raise OptionError(
                f"{format_option('linear_features')} needs {format_option('model', 'additive')}, "
                f"but the model is {family}."
            )
        return
    reasons = UNSUPPORTED_OPTIONS | ({"epochs": "an update is one Newton solve"} if is_update else {})
    for name in sorted(settings.explicit_options.intersection(reasons)):
        value = getattr(settings, name)
        if not np.array_equal(value, getattr(Settings, name)):
            raise OptionError(
                f"{format_option('model', 'additive')} does not support {format_option(name, value)}: "
                f"{reasons[name]}. Leave the option out."
            )
    if settings.loss == "perceptron":
        raise OptionError(
            f"{format_option('model', 'additive')} does not support {format_option('loss', 'perceptron')}, "
            f"whose minimum is the zero vector. Use {format_option('loss', 'hinge')}."
        )
