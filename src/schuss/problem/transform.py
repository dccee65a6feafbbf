"""The coordinate systems of the parameters, and the only conversions between them.

Parameters have shape ``(output_count, feature_count + 1)``, with the intercept last. All the systems describe the same
model. With a row ``x`` of the design matrix, and a score ``s = x @ w + b``:

============  ===================  ===================================  ==============================================
System        Coefficients         Intercept                            Used by
============  ===================  ===================================  ==============================================
user units    ``w * target_unit``  ``b * target_unit + target_center``  `Model.coef`, `Model.intercept`, ``initial``
stored        ``w``                ``b``                                the backends, which never rewrite ``x``
centered      ``w``                ``b + center @ w``                   `Problem`, the training state, saved files
standardized  ``w * scale``        ``b + center @ w``                   the definition of the penalty, gradient norms
============  ===================  ===================================  ==============================================

Centered coordinates are the hub: unless its name says otherwise, a method takes or returns those. Their coefficients
are the stored ones, so `Penalty` applies to both, with ``scale`` folded into its strengths.

A solver may need a centering of its own. The objective's ``center`` is 0 for sparse features, and for all features
under ``standardize=False``. The Newton solver and proximal SDCA nevertheless center on the feature means, which
decouples the intercept from the coefficients. Such a solver derives a second transform by
`ParameterTransform.with_center`, and moves parameters between the two by `ParameterTransform.convert_to`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from schuss.data.blocks import Array


def _shift_intercept(params: Array, shift: Array, sign: float = 1.0) -> Array:
    """Return new parameters that give the same scores once ``sign * shift`` is subtracted from the features."""
    shifted = params.copy()
    shifted[..., -1] += sign * (params[..., :-1] @ shift)
    return shifted


def _shift_gradient(gradient: Array, shift: Array) -> Array:
    """Convert ``gradient`` in place to that for the parameters of `_shift_intercept`, and return it."""
    gradient[..., :-1] -= gradient[..., -1:] * shift
    return gradient


@dataclass(frozen=True, eq=False, repr=False)
class ParameterTransform:
    """Converts parameters and gradients between the coordinate systems of this module's docstring.

    Except for user units, arrays may have any shape ``(..., feature_count + 1)``. Only `gradient_from_stored` works in
    place; the other methods return new arrays.

    Attributes
    ----------
    center, scale : ndarray of shape (feature_count,)
        The standardized features are ``(x - center) / scale``.
    frozen : ndarray of shape (feature_count,)
        A mask of the features whose coefficient is fixed at 0.
    fit_intercept : bool
        Whether the intercept is a free parameter.
    target_center, target_unit : float
        The loss sees the target ``(y - target_center) / target_unit``.

    Examples
    --------
    >>> transform = ParameterTransform(np.array([10.0]), np.array([2.0]), np.array([False]), fit_intercept=True)
    >>> transform.to_stored(np.array([[3.0, 1.0]])).tolist()
    [[3.0, -29.0]]
    >>> transform.to_standardized(np.array([[3.0, 1.0]])).tolist()
    [[6.0, 1.0]]
    """

    center: Array
    scale: Array
    frozen: Array
    fit_intercept: bool
    target_center: float = 0.0
    target_unit: float = 1.0

    @cached_property
    def free_mask(self) -> Array:
        """A mask of the parameters that training may change."""
        return np.concatenate((~self.frozen, [self.fit_intercept]))

    @cached_property
    def inverse_scale(self) -> Array:
        """The derivative of each parameter with respect to its standardized value, or 0 if it is not free."""
        inverse_scale = np.empty(len(self.scale) + 1)
        np.divide(~self.frozen, self.scale, out=inverse_scale[:-1])
        inverse_scale[-1] = self.fit_intercept
        return inverse_scale

    @cached_property
    def has_center(self) -> bool:
        """Whether centered and stored coordinates differ."""
        return bool(self.center.any())

    def with_center(self, center: Array) -> Self:
        """Return the transform for features centered on ``center``, which may be a GPU array."""
        return self.with_scaling(center, self.scale)

    def with_scaling(self, center: Array, scale: Array) -> Self:
        """Return the transform for features standardized by ``center`` and ``scale``."""
        return type(self)(center, scale, self.frozen, self.fit_intercept, self.target_center, self.target_unit)

    def convert_to(self, other: "ParameterTransform", params: Array) -> Array:
        """Return ``params`` in the centered coordinates of ``other``."""
        return _shift_intercept(params, other.center - self.center)

    def convert_gradient_to(self, other: "ParameterTransform", gradient: Array) -> Array:
        """Return the gradient with respect to the centered parameters of ``other``."""
        return _shift_gradient(gradient.copy(), other.center - self.center)

    def to_stored(self, params: Array) -> Array:
        """Return ``params`` in stored coordinates."""
        return _shift_intercept(params, self.center, -1.0) if self.has_center else params.copy()

    def from_stored(self, stored_params: Array) -> Array:
        """Invert `to_stored`."""
        return _shift_intercept(stored_params, self.center) if self.has_center else stored_params.copy()

    def gradient_from_stored(self, gradient: Array) -> Array:
        """Convert a gradient with respect to stored parameters in place, and return it."""
        return _shift_gradient(gradient, self.center) if self.has_center else gradient

    def to_standardized(self, params: Array) -> Array:
        """Return ``params`` in standardized coordinates."""
        standardized: Array = params * np.append(self.scale, 1.0)
        return standardized

    def from_standardized(self, standardized_params: Array) -> Array:
        """Invert `to_standardized`, with 0 for the parameters that are not free."""
        params: Array = standardized_params * self.inverse_scale
        return params

    def gradient_to_standardized(self, gradient: Array) -> Array:
        """Return the gradient with respect to standardized parameters, with 0 for those that are not free."""
        standardized: Array = gradient * self.inverse_scale
        return standardized

    def to_user_units(self, params: Array) -> tuple[Array, Array]:
        """Return the coefficients, of shape ``(output_count, feature_count)``, and the intercepts, in user units."""
        stored_params = self.to_stored(params) if self.has_center else params
        coef = np.multiply(stored_params[:, :-1], self.target_unit, order="C")
        intercept = stored_params[:, -1] * self.target_unit + self.target_center
        return coef, intercept

    def from_user_units(self, coef: Array, intercept: Array) -> Array:
        """Invert `to_user_units`."""
        return self.from_stored(np.column_stack([coef, intercept - self.target_center]) / self.target_unit)
