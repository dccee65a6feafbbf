"""Convert an estimator's arguments for the training layer, and its outcome to scikit-learn's warnings and errors.

The training layer is imported on first use, so that a pickled estimator predicts without loading Numba.
"""

import math
import warnings

import numpy as np
import sklearn.exceptions
from numpy.typing import ArrayLike

from schuss import errors
from schuss.data.blocks import Array, Block, MemorySource
from schuss.estimators.input_checks import CheckedMatrix, VectorLike
from schuss.features.array_encoder import ArrayEncoder
from schuss.features.datasets import encode_rows
from schuss.features.targets import Outcome
from schuss.formulas.losses import KinkedLoss
from schuss.options import Settings
from schuss.problem.statistics import FeatureStatistics
from schuss.solvers.convergence import StopReason
from schuss.training.result import FitResult

MIN_EXPLAINED = -100
"""A fit whose loss is over 100 times the null model's has diverged in practice, though it did not overflow."""

FLOAT32_TOL_FRACTION = 1 / 20
"""The fraction of ``tol`` that rounding the coefficients to float32 may add to the relative gap."""


class ConvergenceWarning(errors.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):  # type: ignore[misc]
    """A filter for either library's warning catches this one."""


class DivergenceError(errors.DivergenceError, ValueError):
    """Also a ValueError, like scikit-learn's overflow error."""


def build_encoder(classes: Array | None, feature_count: int) -> ArrayEncoder:
    """Return the encoder that takes ``X`` as it is, and maps ``y`` to indices in ``classes`` unless that is None."""
    return ArrayEncoder(Outcome("y", classes), feature_count, [])


def encode_block(encoder: ArrayEncoder, X: CheckedMatrix, y: VectorLike, sample_weight: VectorLike) -> Block:
    """Return the rows as one block, without copying ``X`` if its layout allows."""
    (batch,) = encode_rows(encoder, X, labeled=True, target=y, weight=sample_weight)
    return batch.block


def _check_initial_array(name: str, values: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    """Return ``values``, or zeros, in ``shape``. For a single output, any shape of the same size is accepted."""
    array = np.zeros(shape) if values is None else np.asarray(values, float)
    if array.shape != shape and (shape[0] > 1 or array.size != math.prod(shape)):
        raise errors.DataError(f"Provided {name} does not match dataset: its shape is {array.shape}, not {shape}.")
    return array.reshape(shape)


def check_initial_model(
    coef: ArrayLike | None, intercept: ArrayLike | None, encoder: ArrayEncoder
) -> tuple[Array, Array]:
    """Return ``coef`` in the shape (output_count, feature_count) and ``intercept`` in (output_count,). None is 0."""
    classes = encoder.classes
    output_count = len(classes) if classes is not None and len(classes) > 2 else 1
    return (
        _check_initial_array("coef_init", coef, (output_count, encoder.feature_count)),
        _check_initial_array("intercept_init", intercept, (output_count,)),
    )


def fit_block(
    block: Block,
    settings: Settings,
    classes: Array | None,
    *,
    validation_block: Block | None = None,
    previous: FitResult | None = None,
) -> FitResult:
    """Call `fit_linear_model`, and raise scikit-learn's error if the run overflows."""
    from schuss.training.fit import fit_linear_model

    source = MemorySource(block)
    validation = None if validation_block is None else MemorySource(validation_block)
    try:
        return fit_linear_model(source, settings, classes, validation=validation, previous=previous, lenient=True)
    except errors.DivergenceError as error:
        raise DivergenceError(
            f"Floating-point under-/overflow occurred at epoch #{error.epoch}. Scaling input data with "
            "StandardScaler or MinMaxScaler might help. The default solver, with no learning rate, needs no scaling."
        ) from None


def warn_if_not_converged(result: FitResult, tol: float | None, *, is_certified: bool) -> None:
    """Warn if the fit is far worse than the null model, or if neither ``tol`` nor a stopping rule ended it."""
    if (result.explained or 0) < MIN_EXPLAINED and result.loss_name != "perceptron":
        message = (
            "The model fits far worse than a constant. "
            "Scale the features, lower eta0, or use the default solver, with no learning rate set."
        )
    elif tol is None or result.converged:
        return
    elif result.stop_code is StopReason.MAX_EPOCHS:
        message = (
            "Maximum number of iteration reached before convergence. Consider increasing max_iter to improve the fit."
        )
    elif is_certified and not result.state.is_stopped_by_user:
        message = f"Training ended before it reached tol={tol:g}: {result.stop_reason}."
    else:
        return
    warnings.warn(message, ConvergenceWarning, stacklevel=3)


def is_float32_sufficient(result: FitResult, tol: float | None) -> bool:
    """Return whether the certificate at ``tol``, if there is one, survives rounding the model to float32."""
    if not (tol and result.converged and result.column_summary):
        return True
    statistics = FeatureStatistics(result.column_summary)
    coef_error = result.coef - result.coef.astype(np.float32)
    score_bias = coef_error @ statistics.mean
    if len(result.intercept) > 1:  # A single intercept stays in float64.
        score_bias += result.intercept - result.intercept.astype(np.float32)
    squared_error = float(score_bias @ score_bias + np.square(coef_error).sum(axis=0) @ statistics.variance)
    # At the minimum, a smooth loss grows quadratically in an error of the scores, and a non-smooth loss linearly.
    increase = math.sqrt(squared_error) if isinstance(result.loss, KinkedLoss) else squared_error
    return increase <= FLOAT32_TOL_FRACTION * tol * result.objective
