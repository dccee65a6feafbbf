"""The elementary functions that formulas call. A backend may compile its own vectorized versions instead."""

import math


def sqrt(x: float) -> float:
    """Return the square root of ``x``."""
    return x**0.5  # type: ignore[no-any-return]


def exp(x: float) -> float:
    """Return ``e`` to the power ``x``."""
    return math.exp(x)


def log(x: float) -> float:
    """Return the natural logarithm of a positive, finite ``x``."""
    return math.log(x)
