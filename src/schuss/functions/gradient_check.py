"""Compare a user's gradient with central finite differences of the loss."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.function_operator import FunctionOperator
from schuss.data.blocks import Array
from schuss.data.parameter_tree import Leaf
from schuss.errors import DataError, OptionError, format_option

MAX_ROW_COUNT = 64
MAX_ELEMENT_COUNT = 32
"""A larger array is checked at this many elements, and along one random direction, which covers all of them."""

ROUNDING_ERROR_FACTOR = 8
"""The assumed error of a loss value, in units of the machine epsilon."""


class Precision(NamedTuple):
    """The machine epsilon of the user's loss, the relative step that suits it, and the relative error that passes."""

    epsilon: float
    step: float
    tolerance: float


FLOAT64 = Precision(epsilon=2.0**-52, step=1e-6, tolerance=1e-4)
FLOAT32 = Precision(epsilon=2.0**-23, step=3e-3, tolerance=1e-2)


class Derivative(NamedTuple):
    """A derivative from the user's gradient and from finite differences, and the relative error between them."""

    parameter: str
    analytic: float
    numeric: float
    error: float


@dataclass(frozen=True)
class GradientCheck:
    """What `schuss.check_gradient` returns. It is true if the check passed.

    Attributes
    ----------
    derivatives : list
        For each array of the parameters, its worst derivative: ``parameter``, ``analytic``, ``numeric`` and ``error``.
        The error is the difference beyond the uncertainty of ``numeric``, over the array's largest derivative.
    tolerance : float
        The largest error that passes: 1e-4, or 1e-2 for a loss in float32.
    """

    derivatives: list[Derivative]
    tolerance: float

    @property
    def passed(self) -> bool:
        """Whether every error is within ``tolerance``."""
        return all(derivative.error <= self.tolerance for derivative in self.derivatives)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        if self.passed:
            return f"The gradient matches finite differences of the loss, to a relative error of {self.tolerance:g}."
        mismatches = [
            f"for {name} it is {analytic:.6g}, and they give {numeric:.6g}"
            for name, analytic, numeric, error in self.derivatives
            if not error <= self.tolerance
        ]
        return f"The gradient does not match finite differences of the loss: {'; '.join(mismatches)}."


def run_gradient_check(operator: FunctionOperator, params: Array, seed: int) -> GradientCheck:
    """Check the gradient at ``params`` on a random batch."""
    if operator.loss_function is None:
        raise OptionError(f"A gradient check needs the loss function, as {format_option('loss')}.")
    rng = np.random.default_rng(seed)
    batch_size = min(operator.row_count, MAX_ROW_COUNT)
    batch = operator.take_rows(np.sort(rng.choice(operator.row_count, batch_size, replace=False)))

    def compute_loss(change: Array | float) -> float:
        return operator.compute_loss(params + change, batch)

    loss = compute_loss(0.0)
    if not np.isfinite(loss):
        raise DataError(f"The loss at theta0 is {loss}, so it has no gradient to check.")
    gradient = operator.compute_gradient(params, batch)[0]
    precision = _infer_precision(compute_loss, params[0], rng)
    step_sizes = precision.step * np.maximum(np.abs(params[0]), 1.0)
    derivatives = []
    for leaf in operator.tree.leaves:
        rows = []
        names = []
        for name, direction in _generate_directions(leaf, gradient, rng):
            step_size = float(np.linalg.norm(step_sizes * direction))
            above = compute_loss(step_size * direction)
            below = compute_loss(-step_size * direction)
            # The one-sided differences enclose the derivative, or a subgradient at a non-smooth point.
            uncertainty = abs(above - 2 * loss + below) + ROUNDING_ERROR_FACTOR * precision.epsilon * abs(loss)
            analytic = gradient[direction != 0] @ direction[direction != 0]
            rows.append((analytic, (above - below) / (2 * step_size), uncertainty / (2 * step_size)))
            names.append(name)
        if rows:
            derivatives.append(_select_worst(names, np.array(rows), precision.tolerance))
    return GradientCheck(derivatives, precision.tolerance)


def _infer_precision(compute_loss: Callable[[Array], float], params: Array, rng: np.random.Generator) -> Precision:
    """Return `FLOAT32` if the losses at two random points near ``params`` are both exact in that type."""
    losses = np.array([compute_loss(FLOAT32.step * rng.random(len(params))) for _ in range(2)])
    with np.errstate(over="ignore"):
        return FLOAT32 if (losses.astype(np.float32) == losses).all() else FLOAT64


def _generate_directions(leaf: Leaf, gradient: Array, rng: np.random.Generator) -> Iterator[tuple[str, Array]]:
    """Yield the name and the unit vector of each derivative of ``leaf`` to check."""
    leaf_gradient = gradient[leaf.span]
    element_count = len(leaf_gradient)
    indices = np.arange(element_count)
    if element_count > MAX_ELEMENT_COUNT:
        indices = rng.choice(element_count, MAX_ELEMENT_COUNT, replace=False)
        indices[0] = np.abs(leaf_gradient).argmax()
    for index in indices.tolist():
        direction = np.zeros(len(gradient))
        direction[leaf.span.start + index] = 1.0
        yield leaf.get_element_name(index), direction
    if element_count > MAX_ELEMENT_COUNT:
        direction = np.zeros(len(gradient))
        direction[leaf.span] = rng.choice([-1, 1], element_count) / np.sqrt(element_count)
        yield f"{leaf.name} along a random direction", direction


def _select_worst(names: list[str], rows: Array, tolerance: float) -> Derivative:
    """Return the derivative of largest error among ``rows`` of (analytic, numeric, uncertainty)."""
    analytic, numeric, uncertainty = rows.T
    with np.errstate(invalid="ignore"):
        scale = np.nan_to_num(np.abs(rows[:, :2]), posinf=0).max() or 1.0
        errors = np.nan_to_num((np.abs(analytic - numeric) - uncertainty).clip(0) / scale, nan=np.inf, posinf=np.inf)
    # A failing element is more informative than the random direction, which comes last.
    index = int(errors[:MAX_ELEMENT_COUNT].argmax())
    if errors[index] <= tolerance:
        index = int(errors.argmax())
    return Derivative(names[index], float(analytic[index]), float(numeric[index]), float(errors[index]))
