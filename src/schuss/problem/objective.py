"""The definition of the objective, apart from its loss and its rows. A fitted model stores it."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from schuss.backends.queries import TargetTransform
from schuss.data.blocks import Array
from schuss.formulas.penalty import Penalty
from schuss.problem.transform import ParameterTransform


@dataclass(frozen=True, eq=False, repr=False)
class Objective:
    """The weighted mean loss plus an elastic-net penalty on the coefficients of ``(x - center) / scale``.

    The fields are what a model file stores. Solvers work through `penalty` and `transform`, which derive from them;
    `ParameterTransform` describes ``center``, ``scale`` and ``frozen``.
    """

    target_transform: TargetTransform
    alpha: float
    l1_ratio: float
    fit_intercept: bool
    center: Array
    scale: Array
    frozen: Array
    penalty_factors: Array | None = None
    """A non-negative factor for each feature, which multiplies its penalty. None is 1 for all."""
    signs: Array | None = None
    """For each feature, +1 if its coefficients must not be negative, -1 if not positive, and 0 for no bound."""

    @cached_property
    def penalty(self) -> Penalty:
        """The penalty, as a function of centered or stored parameters."""
        return Penalty.create_elastic_net(self.alpha, self.l1_ratio, self.scale, self.penalty_factors, self.signs)

    @property
    def penalizes_all_features(self) -> bool:
        """Whether every coefficient has a positive penalty."""
        return self.alpha > 0 and (self.penalty_factors is None or bool(self.penalty_factors.all()))

    @cached_property
    def transform(self) -> ParameterTransform:
        """The conversions between coordinate systems."""
        return ParameterTransform(
            self.center,
            self.scale,
            self.frozen,
            self.fit_intercept,
            self.target_transform.center,
            self.target_transform.unit,
        )

    def compute_gradient_norms(self, params: Array, loss_gradients: Array) -> Array:
        """Return the norm of the minimum-norm subgradient in standardized coordinates, over the last two axes."""
        gradients = loss_gradients + self.penalty.compute_l2_gradient(params)
        if self.penalty.is_nonsmooth:
            gradients = self.penalty.compute_min_norm_subgradient(params, gradients)
        gradients = self.transform.gradient_to_standardized(gradients)
        norms: Array = np.sqrt(np.einsum("...kj,...kj->...", gradients, gradients))
        return norms

    def compute_gradient_norm(self, params: Array, loss_gradient: Array) -> float:
        """Return `compute_gradient_norms` for one set of parameters."""
        return float(self.compute_gradient_norms(params, loss_gradient))

    def pad_features(self, feature_count: int) -> Self:
        """Return the objective extended to ``feature_count`` features. The new ones are plain unscaled indicators."""
        padding = (0, feature_count - len(self.scale))
        factors = self.penalty_factors
        return dataclasses.replace(
            self,
            center=np.pad(self.center, padding),
            scale=np.pad(self.scale, padding, constant_values=1),
            frozen=np.pad(self.frozen, padding),
            penalty_factors=None if factors is None else np.pad(factors, padding, constant_values=1),
            signs=None if self.signs is None else np.pad(self.signs, padding),
        )
