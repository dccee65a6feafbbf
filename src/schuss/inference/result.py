"""The covariance of a fit and its summary statistics, and their saved form."""

import dataclasses
import enum
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from schuss.data.blocks import Array
from schuss.features.encoder import Encoder
from schuss.inference.core import Core
from schuss.options import COVARIANCE_KINDS
from schuss.schema import build_field_error, check_array, check_field, parse_record
from schuss.training.result import FitResult

ARRAY_PREFIX = "inference."
CHUNK_COEFFICIENTS = 1000


class Status(enum.IntEnum):
    """Whether a coefficient has an estimate, or why it has none."""

    ESTIMATED = 0
    FIXED = 1
    """A reference level, or the intercept of a model without one."""
    COLLINEAR = 2
    INFINITE = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class InferenceSummary:
    """The statistics of a fit with a covariance. A value is None where it is undefined.

    Attributes
    ----------
    kind
        The value of the option ``covariance``.
    is_bayesian
        Whether the fit is penalized, so that the covariance is that of the posterior under the penalty as a prior.
    is_conditional
        Whether pairs were selected on the same rows, which the covariance does not account for.
    observation_count
        The number of rows, or the sum of frequency weights.
    parameter_count
        The number of identified coefficients; under a penalty, the effective degrees of freedom.
    degrees_of_freedom
        Those of the t distribution for least squares, and otherwise None for the normal distribution.
    dispersion
        The factor of the classical covariance: ``pearson_dispersion`` if the family has a free one, and otherwise 1.
        An additive model uses the one with which it estimated its penalties.
    pearson_dispersion
        Pearson's statistic over ``observation_count - parameter_count``.
    notes
        What was found about collinear features, infinite estimates, groups and leverages.
    """

    kind: str
    is_bayesian: bool
    is_conditional: bool
    observation_count: float
    parameter_count: float
    group_count: int | None
    degrees_of_freedom: float | None
    dispersion: float
    pearson_dispersion: float | None
    deviance: float
    null_deviance: float | None
    log_likelihood: float | None
    aic: float | None
    notes: list[str]

    @property
    def label(self) -> str:
        """The kind of covariance, as summaries name it."""
        label = self.kind if self.group_count is None else f"clustered in {self.group_count:,} groups"
        if self.is_bayesian:
            label = "Bayesian" if self.kind == "classical" else f"Bayesian, {label}"
        return f"{label}, conditional on the selected pairs" if self.is_conditional else label

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of `InferenceSummary` as JSON-compatible values."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(InferenceSummary)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Inference(InferenceSummary):
    """An `InferenceSummary` with the covariance. Each array's last axis is the features, and then the intercept.

    A softmax model has a contrast for each class but the first. Any other model has one.

    Attributes
    ----------
    factor : ndarray of shape (rank, contrasts, feature_count + 1)
        The covariance is the sum of the outer products of these parameter vectors. Unlike the matrix itself, they give
        the variance of a prediction without cancellation.
    null_directions : ndarray of shape (count, contrasts, feature_count + 1)
        The directions in which the parameters are not identified, scaled so that the largest typical effect is 1.
    status : ndarray of shape (contrasts, feature_count + 1)
        Each coefficient's `Status`.
    totals : ndarray of shape (2, feature_count + 1)
        Each feature's sum over the observations, and its sum under the weights times any exposures.
    core
        For an additive model. The last axis of ``factor`` and ``null_directions`` is then the core and the intercept.
    """

    factor: Array = dataclasses.field(repr=False)
    null_directions: Array = dataclasses.field(repr=False)
    status: Array = dataclasses.field(repr=False)
    totals: Array = dataclasses.field(repr=False)
    core: Core | None = dataclasses.field(default=None, repr=False)

    @cached_property
    def standard_errors(self) -> Array:
        """In the shape of ``status``, with NaN for the coefficients that have no estimate."""
        variances = self.outer_variances.copy()
        for indices in np.array_split(np.arange(variances.shape[1]), variances.size // CHUNK_COEFFICIENTS + 1):
            variances[:, indices] += np.square(self.select_factor(indices)).sum(axis=0)
        return np.where(self.status == Status.ESTIMATED, np.sqrt(variances), np.nan)

    @property
    def outer_variances(self) -> Array:
        """In the shape of ``status``, the variances that `select_factor` leaves out. A linear model has none."""
        if self.core is None:
            return np.zeros(self.status.shape)
        variances = np.pad(self.core.outer_variances[:, : self.status.shape[1] - 1], ((0, 0), (0, 1)))
        return variances if len(variances) == 1 else variances[1:] + variances[0]

    def select_factor(self, indices: Array) -> Array:
        """Return the factor of the features ``indices``, with shape (rank, contrasts, len(indices))."""
        if self.core is None:
            return self.factor[:, :, indices]
        rank, contrast_count, width = self.factor.shape
        products = self.core.feature_map[indices] @ self.factor.reshape(-1, width).T
        return np.asarray(products.T).reshape(rank, contrast_count, len(indices))

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays that a model file stores beside `to_dict`."""
        arrays = {
            ARRAY_PREFIX + name: getattr(self, name) for name in ("factor", "null_directions", "status", "totals")
        }
        return arrays if self.core is None else arrays | self.core.to_arrays()

    @classmethod
    def from_dict(cls, record: object, arrays: dict[str, Array], encoder: Encoder, fit: FitResult) -> Self:
        """Invert `to_dict` and `to_arrays` for the model of ``encoder`` and ``fit``, or raise `ModelFileError`."""
        summary = parse_record(record, InferenceSummary, "inference")
        check_field("inference.kind", summary.kind, summary.kind in COVARIANCE_KINDS, "a kind of covariance")
        degrees = summary.degrees_of_freedom
        is_valid = degrees is None or 0 < degrees < math.inf
        check_field("inference.degrees_of_freedom", degrees, is_valid, "a positive number")
        shape = max(len(fit.coef) - 1, 1), fit.coef.shape[1] + 1
        core = None
        if fit.additive is not None:
            core = Core.from_arrays(arrays, fit.additive.basis, encoder.get_scoring_coef(fit.coef).shape)
        factor_shape = None, shape[0], shape[1] if core is None else len(core.columns) + 1

        def get_array(name: str, expected_shape: tuple[int | None, ...], dtype: type = float) -> Array:
            array = check_array(ARRAY_PREFIX + name, arrays.get(ARRAY_PREFIX + name), expected_shape, dtype)
            if not np.isfinite(array).all():
                raise build_field_error(ARRAY_PREFIX + name, "holds NaN or infinity")
            return array

        status = get_array("status", shape, np.int8)
        check_field("inference.status", status, np.isin(status, list(Status)).all(), "codes from 0 to 3")
        return cls(
            **summary.to_dict(),
            factor=get_array("factor", factor_shape),
            null_directions=get_array("null_directions", factor_shape),
            status=status,
            totals=get_array("totals", (2, shape[1])),
            core=core,
        )
