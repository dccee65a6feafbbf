"""`exp` and `log` for the CPU in plain arithmetic, which vectorizes where a call to the C library cannot.

Both are within a few units in the last place. Their polynomials are evaluated by Estrin's scheme, and the compiler
must not reassociate them.
"""

import math
from collections.abc import Callable

import numpy as np
from numba.extending import overload

from schuss.formulas import elementary

JIT_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "forceinline": True, "no_cfunc_wrapper": True}

LOG2_E = 1.4426950408889634
LN2_HIGH = 0.693147180369123816490
LN2_LOW = 1.90821492927058770002e-10
"""``log(2)`` in two parts, of which the first has an exact product with any exponent."""

ROUNDING_SHIFT = 1.5 * 2**52
"""Adding this rounds a number to an integer, which is then in the low bits of the sum."""

MIN_EXP_ARGUMENT = -708
MAX_EXP_ARGUMENT = 709

MANTISSA_BITS = 52
EXPONENT_BIAS = 1023
BITS_OF_ONE = 0x3FF0000000000000
BITS_OF_SQRT_HALF = 0x3FE6A09E667F3BCD
BITS_OF_2_TO_52 = 0x4330000000000000

_EXP = tuple(1 / math.factorial(power) for power in range(14))
"""The Taylor coefficients of ``exp``."""

_ATANH = tuple(2 / (2 * power + 1) for power in range(10))
"""The Taylor coefficients of ``2 atanh(s) / s`` in ``s^2``."""


def _compute_exp(x: float) -> float:
    """With ``x = k log(2) + r``, a Taylor polynomial gives ``exp(r)``, and ``k`` goes into the exponent's bits."""
    shifted = x * LOG2_E + ROUNDING_SHIFT
    k = shifted - ROUNDING_SHIFT
    r = (x - k * LN2_HIGH) - k * LN2_LOW
    r2 = r * r
    r4 = r2 * r2
    low = (_EXP[2] + _EXP[3] * r) + (_EXP[4] + _EXP[5] * r) * r2
    middle = (_EXP[6] + _EXP[7] * r) + (_EXP[8] + _EXP[9] * r) * r2
    high = (_EXP[10] + _EXP[11] * r) + (_EXP[12] + _EXP[13] * r) * r2
    exponent = np.float64(shifted).view(np.uint64) + np.uint64(EXPONENT_BIAS)
    power = np.uint64(exponent << np.uint64(MANTISSA_BITS)).view(np.float64)
    # This grouping has the shortest dependency chain, which is the latency of an update on a single row.
    scaled_r2 = r2 * power
    result = (middle + high * r4) * (scaled_r2 * r4) + (low * scaled_r2 + (power + r * power))
    return 0.0 if x < MIN_EXP_ARGUMENT else math.inf if x > MAX_EXP_ARGUMENT else float(result)


def _compute_log(x: float) -> float:
    """With ``x = m 2^k`` and ``m`` near 1, ``log(m) = 2 atanh(s)`` for ``s = (m - 1) / (m + 1)``."""
    bits = np.float64(x).view(np.uint64)
    exponent = (bits + np.uint64(BITS_OF_ONE - BITS_OF_SQRT_HALF)) >> np.uint64(MANTISSA_BITS)
    m = np.uint64(bits - (exponent << np.uint64(MANTISSA_BITS)) + np.uint64(BITS_OF_ONE)).view(np.float64)
    k = np.uint64(exponent | np.uint64(BITS_OF_2_TO_52)).view(np.float64) - (2.0**MANTISSA_BITS + EXPONENT_BIAS)
    s = (m - 1) / (m + 1)
    s2 = s * s
    s4 = s2 * s2
    low = (_ATANH[1] + _ATANH[2] * s2) + (_ATANH[3] + _ATANH[4] * s2) * s4
    high = (_ATANH[5] + _ATANH[6] * s2) + (_ATANH[7] + _ATANH[8] * s2 + _ATANH[9] * s4) * s4
    return float(k * LN2_HIGH + (2 * s + (s * s2 * (low + high * (s4 * s4)) + k * LN2_LOW)))


def _register_overload(function: Callable[[float], float], implementation: Callable[[float], float]) -> None:
    """Make compiled code call ``implementation`` in place of ``function``."""
    function.overloaded = True  # type: ignore[attr-defined]
    overload(function, jit_options=JIT_OPTIONS, strict=False)(lambda x: implementation)


_register_overload(elementary.exp, _compute_exp)
_register_overload(elementary.log, _compute_log)
