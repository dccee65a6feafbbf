"""The subproblem of proximal Newton: minimize a quadratic form plus an L1 penalty, within bounds on the signs.

Coordinate descent finds the signs. On the face of the orthant with those signs the problem is smooth, and Newton steps,
which collinear columns cannot slow, finish it. A coordinate that would change sign stops at 0.
"""

import math
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel, register_inline
from schuss.data.blocks import Array
from schuss.formulas.penalty import Penalty, soft_threshold
from schuss.solvers.newton.linear_algebra import CholeskyFactor, LinearOperator

MAX_EXTRA_FACES = 200
MAX_SWEEPS = 20
MAX_VIOLATION = 1e-9
FACE_STEP_SIZES = (1.0, 0.5, 0.2, 0.05, 0.01)

register_inline(soft_threshold)


class LassoResult(NamedTuple):
    """The penalized form's decrease, and the largest fraction by which the gradient at a zero exceeds ``l1``.

    For a bound without an L1 term, the fraction is of the gradient that the form's diagonal gives a vector as long as
    the solution.
    """

    decrease: float
    violation: float


class FaceStep(NamedTuple):
    """A point, the quadratic form's gradient there, and the penalized form's decrease from the previous point."""

    x: Array
    gradient: Array
    decrease: float


def solve_lasso(matrix: Array, penalty: Penalty, x: Array, gradient: Array, factor: CholeskyFactor) -> LassoResult:
    """Move ``x`` and the form's ``gradient`` to the minimum in place, and leave the last face in ``factor``.

    ``penalty`` has an entry for each row of ``matrix``, which must already include its L2 term. ``x`` must satisfy its
    bounds.
    """
    l1 = penalty.l1
    signs = np.zeros(len(x)) if penalty.signs is None else penalty.signs
    face = np.empty(len(x), np.intp)
    face_gradient = np.empty(len(x))
    backup = np.empty((2, len(x)))
    decrease = 0.0
    violation = 0.0
    for _ in range(MAX_EXTRA_FACES + len(x)):
        # A sweep would bring back the coordinates that a step has just stopped, before the others could adapt.
        sweep_count = MAX_SWEEPS if violation < math.inf else 0
        sweep_decrease, size = _coordinate_descent_kernel()(
            matrix, l1, signs, x, gradient, sweep_count, face, face_gradient
        )
        ascent = factor.factorize(matrix, face[:size]).solve(face_gradient[:size])
        step_decrease, violation = _face_step_kernel()(matrix, l1, signs, x, gradient, face[:size], ascent, backup)
        decrease += sweep_decrease + step_decrease
        if violation <= MAX_VIOLATION:
            break
    return LassoResult(decrease, violation)


def take_face_step(
    multiply: LinearOperator, penalty: Penalty, x: Array, gradient: Array, signs: Array, step: Array
) -> FaceStep:
    """Take ``step`` on the face with these ``signs``, for a matrix that is known only through ``multiply``."""
    is_crossing = penalty.nonsmooth_mask & ((x + step) * signs < 0)
    breakpoints = np.where(is_crossing, -x / np.where(is_crossing, step, 1.0), np.inf)
    first_breakpoint = min(float(breakpoints.min()), 1.0)
    # Stopping many coordinates at once is fastest, but only the step to the first breakpoint is sure to descend.
    for step_size in [size for size in FACE_STEP_SIZES if size > first_breakpoint] + [first_breakpoint]:
        new_x = np.where(breakpoints <= step_size, 0.0, x + step_size * step)
        product = multiply(new_x - x)
        decrease = -float(np.vdot(new_x - x, gradient + product / 2) + penalty.compute_l1_change(x, new_x).sum())
        if decrease > 0 or step_size == first_breakpoint > 0:
            return FaceStep(new_x, gradient + product, decrease)
    return FaceStep(x, gradient, 0.0)


@register_inline
def _set_coordinate(matrix: Array, l1: Array, x: Array, gradient: Array, j: int, value: float) -> float:
    """Set ``x[j]``, update ``gradient``, and return the penalized form's decrease."""
    change = value - x[j]
    decrease: float = l1[j] * (abs(x[j]) - abs(value)) - change * (gradient[j] + change * matrix[j, j] / 2)
    x[j] = value
    if change != 0:
        for i in range(len(x)):
            gradient[i] += change * matrix[j, i]
    return decrease


@lazy_kernel
def _coordinate_descent_kernel(
    matrix: Array,
    l1: Array,
    signs: Array,
    x: Array,
    gradient: Array,
    max_sweep_count: int,
    face: Array,
    face_gradient: Array,
) -> tuple[float, int]:
    """Run coordinate descent until a sweep changes no sign. Return the decrease and the size of the face.

    ``face`` receives the coordinates that the penalty does not hold at 0, and ``face_gradient`` the penalized form's
    derivatives in them.
    """
    decrease = 0.0
    for _ in range(max_sweep_count):
        has_sign_changed = False
        for j in range(len(x)):
            value = soft_threshold(x[j] * matrix[j, j] - gradient[j], l1[j]) / matrix[j, j]
            if value * signs[j] < 0:
                value = 0.0
            has_sign_changed |= value != x[j] and value * x[j] <= 0
            decrease += _set_coordinate(matrix, l1, x, gradient, j, value)
        if not has_sign_changed:
            break
    size = 0
    for j in range(len(x)):
        face[size] = j
        face_gradient[size] = gradient[j] + math.copysign(l1[j], x[j])
        size += x[j] != 0 or (l1[j] == 0 and signs[j] == 0)
    return decrease, size


@lazy_kernel
def _face_step_kernel(
    matrix: Array, l1: Array, signs: Array, x: Array, gradient: Array, face: Array, ascent: Array, backup: Array
) -> tuple[float, float]:
    """Step against ``ascent`` on ``face``, and update ``x`` and ``gradient``.

    Return the fields of `LassoResult`. The violation is infinite if a coordinate stopped at 0.
    """
    for j in range(len(x)):
        backup[0, j] = x[j]
        backup[1, j] = gradient[j]
    first_breakpoint = 1.0
    for i, j in enumerate(face):
        if (l1[j] > 0 or signs[j] != 0) and ascent[i] * x[j] > 0:
            first_breakpoint = min(first_breakpoint, x[j] / ascent[i])
    step_size = 1.0
    while True:
        decrease = 0.0
        for i, j in enumerate(face):
            is_stopped = (l1[j] > 0 or signs[j] != 0) and 0 < x[j] / ascent[i] <= step_size * (1 + 1e-12)
            decrease += _set_coordinate(matrix, l1, x, gradient, j, 0.0 if is_stopped else x[j] - step_size * ascent[i])
        if decrease > 0 or not step_size > first_breakpoint:
            break
        # Reversing the step instead would leave its rounding errors, which may be huge, in the gradient.
        for j in range(len(x)):
            x[j] = backup[0, j]
            gradient[j] = backup[1, j]
        step_size = max(step_size / 3, first_breakpoint) if step_size > 0.01 else first_breakpoint
    squared_norm = 1e-300
    for j in range(len(x)):
        squared_norm += matrix[j, j] * x[j] * x[j]
    violation = 0.0
    for j in range(len(x)):
        if x[j] != 0 or gradient[j] * signs[j] > 0:
            continue
        if l1[j] > 0:
            violation = max(violation, abs(gradient[j]) / l1[j] - 1)
        elif signs[j] != 0:
            violation = max(violation, abs(gradient[j]) / (math.sqrt(matrix[j, j]) * math.sqrt(squared_norm)))
    return decrease, violation if first_breakpoint == 1 else math.inf
