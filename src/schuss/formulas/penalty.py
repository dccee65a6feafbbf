"""The elastic-net penalty, ``sum_j l1[j] * |w[j]| + l2[j] / 2 * w[j]^2``.

The functions are its scalar formulas, which kernels inline and which also apply elementwise to arrays. `Penalty` holds
the strengths of all parameters, and any bounds on their signs.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from schuss.formulas.formula import Array

L1_RESIDUAL_DECAY = 0.998
"""The ``decay`` of `apply_cumulative_l1` for stochastic gradients. It averages over about 500 updates."""

MAX_SQUARED_VALUES = 2**20
"""More parameters are not copied to square them, although BLAS sums the squares faster."""


def compute_elastic_net[T: (float, Array)](weight: T, l1: T, l2: T) -> T:
    """Return the penalty of one parameter."""
    value: T = abs(weight) * (l1 + abs(weight) * l2 / 2)
    return value


def _clip_negative[T: (float, Array)](x: T) -> T:
    """Return ``max(x, 0)``, in a form that is exactly 0 however the compiler reassociates the sum that gave ``x``."""
    return x * (x > 0)


def soft_threshold_asymmetric[T: (float, Array)](value: T, positive_threshold: T, negative_threshold: T) -> T:
    """Return ``value`` moved toward 0, but not past it, by the threshold for its sign."""
    return _clip_negative(value - positive_threshold) - _clip_negative(-value - negative_threshold)


def soft_threshold[T: (float, Array)](value: T, threshold: T) -> T:
    """Return ``sign(value) * max(|value| - threshold, 0)``, the proximal operator of ``threshold * |value|``."""
    return soft_threshold_asymmetric(value, threshold, threshold)


def apply_elastic_net_prox[T: (float, Array)](weight: T, step_size: T | float, l1: T, l2: T) -> T:
    """Return the ``x`` that minimizes ``compute_elastic_net(x, l1, l2) + (x - weight)^2 / (2 * step_size)``."""
    return soft_threshold(weight, step_size * l1) / (1 + step_size * l2)


def apply_cumulative_l1(
    weight: float, threshold: float, positive_residual: float, negative_residual: float, decay: float
) -> tuple[float, float, float]:
    """Soft-threshold ``weight`` by ``threshold`` plus the residual that earlier updates could not apply.

    This is the cumulative L1 penalty of Tsuruoka, Tsujii and Ananiadou (2009). Without the residuals, the noise of the
    last batch would leave almost no weight at exactly 0. A ``decay`` of 0 gives the plain proximal step.

    Return the new weight, and the new residuals for a positive and for a negative weight.
    """
    positive_threshold = decay * positive_residual + threshold
    negative_threshold = decay * negative_residual + threshold
    new_weight = soft_threshold_asymmetric(weight, positive_threshold, negative_threshold)
    shrinkage = weight - new_weight
    return new_weight, positive_threshold - shrinkage, negative_threshold + shrinkage


@dataclass(frozen=True, eq=False, repr=False)
class Penalty:
    """An elastic-net penalty with separate strengths for each parameter, shared by all outputs.

    Its methods take parameters of shape ``(..., parameter_count)``.

    Attributes
    ----------
    l1, l2 : ndarray of shape (parameter_count,)
        The non-negative strengths. The last parameter is the intercept.
    signs : ndarray of shape (parameter_count,), or None
        +1 for a parameter that must not be negative, -1 for one that must not be positive, and otherwise 0. A bound is
        an L1 term that is infinite on one side. The methods that return values assume that ``params`` satisfy it.

    Examples
    --------
    >>> penalty = Penalty(l1=np.array([1.0, 0.0]), l2=np.array([2.0, 0.0]))
    >>> penalty.compute_value(np.array([[3.0, 5.0]]))
    12.0
    >>> penalty.apply_prox(np.array([[3.0, 5.0]]), step_size=0.5).tolist()
    [[1.25, 5.0]]
    """

    l1: Array
    l2: Array
    signs: Array | None = None

    @classmethod
    def create_zero(cls, parameter_count: int) -> Self:
        """Return the penalty that is 0 everywhere."""
        return cls(np.zeros(parameter_count), np.zeros(parameter_count))

    @classmethod
    def create_elastic_net(
        cls, alpha: float, l1_ratio: float, scale: Array, factors: Array | None = None, signs: Array | None = None
    ) -> Self:
        """Return ``alpha * (l1_ratio * |z|_1 + (1 - l1_ratio) / 2 * |z|^2)`` for ``z = scale * coefficients``.

        ``scale``, ``factors`` and ``signs`` have an entry for each feature. A feature's term is multiplied by its
        factor. The intercept is neither penalized nor bounded.
        """
        l1 = np.zeros(len(scale) + 1)
        l2 = np.zeros(len(scale) + 1)
        weighted_scale = scale if factors is None else scale * factors
        if l1_strength := alpha * l1_ratio:
            l1[:-1] = weighted_scale * l1_strength
        if l2_strength := alpha * (1 - l1_ratio):
            np.multiply(weighted_scale, scale, out=l2[:-1])
            l2 *= l2_strength
        return cls(l1, l2, np.append(signs, 0.0) if signs is not None and signs.any() else None)

    @cached_property
    def has_l1(self) -> bool:
        """Whether any parameter has an L1 term."""
        return bool(self.l1.any())

    @property
    def has_bounds(self) -> bool:
        """Whether the sign of any parameter is bounded."""
        return self.signs is not None

    @cached_property
    def is_nonsmooth(self) -> bool:
        """Whether any parameter has an L1 term or a bound."""
        return self.has_l1 or self.has_bounds

    @cached_property
    def nonsmooth_mask(self) -> Array:
        """Whether each parameter has an L1 term or a bound, either of which can hold it at 0."""
        return self.l1 > 0 if self.signs is None else (self.l1 > 0) | (self.signs != 0)

    @cached_property
    def is_zero(self) -> bool:
        """Whether no parameter is penalized. Some may be bounded."""
        return not (self.has_l1 or self.l2.any())

    def scale_by(self, factor: Array | float) -> Self:
        """Return the penalty times ``factor``, which is a number or has an entry for each parameter."""
        return type(self)(self.l1 * factor, self.l2 * factor, self.signs)

    def add_l2(self, strengths: Array) -> Self:
        """Return the penalty with ``strengths`` added to ``l2``."""
        return type(self)(self.l1, self.l2 + strengths, self.signs)

    def select_parameters(self, indices: Array) -> Self:
        """Return the penalty of the parameters ``indices``, which may repeat."""
        return type(self)(self.l1[indices], self.l2[indices], None if self.signs is None else self.signs[indices])

    def project(self, params: Array) -> Array:
        """Return ``params`` with 0 in place of each entry that violates its bound."""
        return params if self.signs is None else np.where(params * self.signs < 0, 0.0, params)

    def compute_values(self, params: Array) -> Array:
        """Return the sums of `compute_elastic_net` over the last axis."""
        if params.size > MAX_SQUARED_VALUES:
            l2_values: Array = np.einsum("...j,...j,j->...", params, params, self.l2) / 2
        else:
            l2_values = np.square(params).dot(self.l2) / 2
        return l2_values + np.abs(params).dot(self.l1) if self.has_l1 else l2_values

    def compute_value(self, params: Array) -> float:
        """Return the penalty of ``params``, of shape ``(output_count, parameter_count)``."""
        return 0.0 if self.is_zero else sum(self.compute_values(params).tolist())

    def compute_l1_value(self, params: Array) -> float:
        """Return the L1 term of `compute_value`."""
        return float((np.abs(params) @ self.l1).sum()) if self.has_l1 else 0.0

    def compute_l1_change(self, old_params: Array, new_params: Array) -> Array:
        """Return the change in each parameter's L1 term, without the cancellation of subtracting two totals."""
        change: Array = self.l1 * (np.abs(new_params) - np.abs(old_params))
        return change

    def compute_l2_gradient(self, params: Array) -> Array:
        """Return the gradient of the L2 term."""
        gradient: Array = self.l2 * params
        return gradient

    def compute_l1_subgradient(self, params: Array) -> Array:
        """Return the subgradient of the L1 term that is 0 wherever ``params`` is."""
        subgradient: Array = self.l1 * np.sign(params)
        return subgradient

    def compute_min_norm_subgradient(self, params: Array, smooth_gradient: Array) -> Array:
        """Return the minimum-norm subgradient of the L1 term, the bounds and a function with ``smooth_gradient``."""
        at_zero = soft_threshold(smooth_gradient, self.l1)
        if self.has_bounds:
            at_zero = -self.project(-at_zero)
        return np.where(params == 0, at_zero, smooth_gradient + self.compute_l1_subgradient(params))

    def apply_prox(self, params: Array, step_size: Array | float) -> Array:
        """Return the proximal operator of ``step_size`` times the penalty, at ``params``."""
        return self.project(apply_elastic_net_prox(params, step_size, self.l1, self.l2))
