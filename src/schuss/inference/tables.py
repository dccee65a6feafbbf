"""The coefficient table, the covariance matrix and the Wald tests of a fit with an `Inference`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option
from schuss.features.encoder import Encoder
from schuss.inference.eligibility import MAX_COEFFICIENTS
from schuss.inference.reference_levels import list_category_terms
from schuss.inference.result import Inference, Status
from schuss.options import OPEN_UNIT_INTERVAL, check_value
from schuss.training.result import FitResult

type Table = dict[str, Array]

RANK_TOLERANCE = 1e-7
"""A term's covariance is singular if its correlation factor has a singular value below this."""


def get_inference(fit: FitResult, method_name: str) -> Inference:
    """Return ``fit.inference``, or raise `OptionError` for ``method_name`` if there is none."""
    if fit.network is not None:
        raise OptionError(
            f"{method_name} is not available for {format_option('model', 'mlp')}, which has no covariance."
        )
    if fit.inference is None:
        raise OptionError(
            f"{method_name} needs a model that was trained with {format_option('covariance')}, such as "
            f"{format_option('covariance', 'HC1')}, and not updated since."
        )
    return fit.inference


def compute_critical_value(inference: Inference, confidence: float) -> float:
    """Return the number of standard errors on each side of a two-sided interval."""
    check_value("confidence", confidence, OPEN_UNIT_INTERVAL)
    tail = (1 - confidence) / 2
    degrees = inference.degrees_of_freedom
    return -float(special.ndtri(tail) if degrees is None else special.stdtrit(degrees, tail))


def compute_contrasts(fit: FitResult) -> Array:
    """Return the parameters, the intercept last. Those of a softmax are relative to its first class."""
    params = np.column_stack([fit.coef, fit.intercept])
    return params if len(params) == 1 else params[1:] - params[0]


class TableRows(NamedTuple):
    """The indices into `Inference.status` of each row of a table."""

    contrasts: Array
    parameters: Array


def list_table_rows(inference: Inference, *, with_references: bool = False) -> TableRows:
    """Return the rows by contrast, each with its intercept first."""
    order = np.roll(np.arange(inference.status.shape[1]), 1)
    is_listed = inference.status[:, order] != Status.FIXED
    is_listed[:, 1:] |= with_references
    contrasts, positions = np.nonzero(is_listed)
    return TableRows(contrasts, order[positions])


def build_coefficient_table(
    encoder: Encoder, fit: FitResult, confidence: float, rows: TableRows | None = None
) -> Table:
    """Return the result of `Model.get_coefficient_table`, for ``rows`` if they are given."""
    inference = get_inference(fit, "get_coefficient_table")
    critical_value = compute_critical_value(inference, confidence)
    rows = rows or list_table_rows(inference)
    status = inference.status[rows]
    coefficients = np.where(status == Status.ESTIMATED, compute_contrasts(fit)[rows], np.nan)
    errors = inference.standard_errors[rows]
    degrees = inference.degrees_of_freedom
    table = {"feature": np.array([*encoder.feature_names, "(intercept)"], object)[rows.parameters]}
    if encoder.classes is not None and len(fit.coef) > 1:
        table["class"] = encoder.classes[1:][rows.contrasts]
    with np.errstate(all="ignore"):
        statistics = coefficients / errors
        tails = special.ndtr(-np.abs(statistics)) if degrees is None else special.stdtr(degrees, -np.abs(statistics))
        table |= {
            "coefficient": coefficients,
            "standard_error": errors,
            "statistic": statistics,
            "p_value": 2 * tails,
            "lower": coefficients - critical_value * errors,
            "upper": coefficients + critical_value * errors,
        }
        if fit.link != "identity":
            table |= {f"exp_{name}": np.exp(table[name]) for name in ("coefficient", "lower", "upper")}
    table |= {name: totals[rows.parameters] for name, totals in _compute_level_totals(encoder, inference).items()}
    table["status"] = np.array([member.name.lower() for member in Status], object)[status]
    return table


def _compute_level_totals(encoder: Encoder, inference: Inference) -> Table:
    """Return the observations of each level, and its exposure or weight. They are NaN for other features."""
    is_level = np.zeros(encoder.feature_count + 1, bool)
    is_level[[index for term in list_category_terms(encoder) for index in term.feature_indices]] = True
    is_level[-1] = True
    counts, weights = np.where(is_level, inference.totals, np.nan)
    if encoder.outcome.exposure:
        return {"rows": counts, "exposure": weights}
    return {"rows": counts, "weight": weights} if encoder.outcome.weight else {"rows": counts}


def build_covariance_matrix(fit: FitResult) -> Array:
    """Return the result of `Model.get_covariance_matrix`."""
    inference = get_inference(fit, "get_covariance_matrix")
    rows = list_table_rows(inference)
    if len(rows.parameters) > MAX_COEFFICIENTS:
        raise OptionError(
            f"get_covariance_matrix is limited to {MAX_COEFFICIENTS:,} coefficients, but this model has "
            f"{len(rows.parameters):,}. Use predict_interval, or train with {format_option('interactions', None)}."
        )
    factor = inference.select_factor(np.arange(inference.status.shape[1]))[:, rows.contrasts, rows.parameters]
    covariance = factor.T @ factor + np.diag(inference.outer_variances[rows])
    is_estimated = inference.status[rows] == Status.ESTIMATED
    return np.where(np.outer(is_estimated, is_estimated), covariance, np.nan)


def build_wald_table(encoder: Encoder, fit: FitResult, *, only_categories: bool = False) -> Table:
    """Return the result of `Model.get_wald_table`. An additive model always lists all its terms."""
    inference = get_inference(fit, "get_wald_table")
    if inference.core is not None:
        labels = np.array([term.label for term in getattr(encoder, "terms", ())], object)
        return {"term": labels} | dict(zip(("df", "statistic", "p_value"), inference.core.tests.copy(), strict=True))
    terms: list[tuple[str, Sequence[int]]]
    if only_categories or hasattr(encoder, "terms"):
        selected = list_category_terms(encoder) if only_categories else getattr(encoder, "terms", ())
        terms = [(term.label, term.feature_indices) for term in selected]
    else:
        terms = [(name, [index]) for index, name in enumerate(encoder.feature_names)]
    contrasts = compute_contrasts(fit)
    tests = [_compute_wald_statistic(inference, contrasts, list(indices)) for _, indices in terms]
    statistics, counts = np.reshape(tests, (-1, 2)).T
    if inference.degrees_of_freedom is None:
        p_values = special.chdtrc(counts, statistics)
    else:
        statistics = statistics / np.maximum(counts, 1)
        p_values = special.fdtrc(counts, inference.degrees_of_freedom, statistics)
    labels = np.array([label for label, _ in terms], object)
    return {"term": labels, "df": counts.astype(int), "statistic": statistics, "p_value": p_values}


def _compute_wald_statistic(inference: Inference, contrasts: Array, indices: list[int]) -> tuple[float, int]:
    """Return the chi-squared statistic for all the features ``indices`` being 0, or NaN, and its degrees of freedom."""
    status = inference.status[:, indices]
    is_tested = np.isin(status, (Status.ESTIMATED, Status.INFINITE))
    count = int(is_tested.sum())
    errors = inference.standard_errors[:, indices][is_tested]
    if not (0 < count <= len(inference.factor) and (errors > 0).all()):
        return np.nan, count
    correlation_factor = inference.factor[:, :, indices][:, is_tested] / errors
    _, singular_values, right_vectors = np.linalg.svd(correlation_factor, full_matrices=False)
    if singular_values[-1] < RANK_TOLERANCE:
        return np.nan, count
    whitened = right_vectors @ (contrasts[:, indices][is_tested] / errors) / singular_values
    return float(whitened @ whitened), count
