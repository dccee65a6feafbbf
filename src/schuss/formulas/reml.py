"""The Fellner-Schall update, whose fixed point maximizes the restricted marginal likelihood (REML) of a penalty.

References
----------
S. N. Wood and M. Fasiolo. A generalized Fellner-Schall method for smoothing parameter optimization with application to
Tweedie location, scale and shape models. Biometrics 73(4), 1071-1081, 2017.
"""

from schuss.formulas.formula import Array

MIN_SQUARED_NORM = 1e-200
"""Added to ``w' S w``, so that coefficients of 0 give a large finite strength."""


def compute_fellner_schall_strength[T: (float, Array)](dispersion: float, edf: T, squared_norm: T) -> T:
    """Return the next ``strength`` of each penalty ``strength / 2 * w' S w`` on a summed loss.

    Parameters
    ----------
    dispersion
        The loss over the negative log likelihood: 1 for the log loss, and twice the residual variance for ``mse``.
        For a mean loss, divide it by the number of rows.
    edf
        The effective degrees of freedom of ``w`` at the current strength, without those of the null space of ``S``.
    squared_norm
        ``w' S w`` at the current minimizer.

    Examples
    --------
    >>> compute_fellner_schall_strength(1.0, 3.0, 12.0)
    0.25
    """
    return dispersion * edf / (squared_norm + MIN_SQUARED_NORM)
