"""The part of a model's summary that comes from its covariance, as text and as JSON-compatible values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import escape_control_characters
from schuss.features.encoder import Encoder
from schuss.inference.result import Inference
from schuss.inference.tables import Table, TableRows, build_coefficient_table, build_wald_table, list_table_rows
from schuss.training.result import FitResult

type Cells = dict[str, list[str]]
"""A table's formatted columns, by heading."""

CONFIDENCE = 0.95
MIN_SHOWN_P_VALUE = 1e-16
MAX_NAME_WIDTH = 48
STATUS_LABELS = {"fixed": "reference", "collinear": "collinear", "infinite": "infinite"}


def build_inference_dict(encoder: Encoder, fit: FitResult, inference: Inference) -> dict[str, Any]:
    """Return the fields of `InferenceSummary`, and the tables as lists of rows. NaN and infinity become None."""
    summary = inference.to_dict() | {"label": inference.label, "confidence": CONFIDENCE}
    if inference.core is None:
        summary["coefficients"] = _convert_to_records(build_coefficient_table(encoder, fit, CONFIDENCE))
    return summary | {"wald_tests": _convert_to_records(build_wald_table(encoder, fit))}


def _convert_to_records(table: Table) -> list[dict[str, Any]]:
    columns = [list(map(_convert_to_json, column.tolist())) for column in table.values()]
    return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]


def _convert_to_json(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int) else str(value)


def describe_inference(inference: Inference) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line that a covariance adds under the summary's headline."""
    degrees = inference.degrees_of_freedom
    distribution = "z tests" if degrees is None else f"t tests on {_format_degrees(degrees)} degrees of freedom"
    yield "errors", f"{inference.label}; {distribution}"
    text = f"{inference.dispersion:.6g}"
    if inference.pearson_dispersion not in (None, inference.dispersion):
        text += f" (Pearson's estimate {inference.pearson_dispersion:.4g})"
    yield "dispersion", text
    residual_degrees = _format_degrees(inference.observation_count - inference.parameter_count)
    text = f"{inference.deviance:,.8g} on {residual_degrees} degrees of freedom"
    if inference.null_deviance is not None:
        text += f" (null model {inference.null_deviance:,.8g})"
    yield "deviance", text if inference.aic is None else f"{text}, AIC {inference.aic:,.8g}"


def _format_degrees(degrees: float) -> str:
    return f"{degrees:,.1f}".removesuffix(".0")


def format_inference_tables(
    encoder: Encoder, fit: FitResult, inference: Inference, feature_indices: Array
) -> Iterator[str]:
    """Yield the notes, the coefficients of ``feature_indices`` in the model's order, and the categories' tests."""
    if inference.notes:
        yield from [*inference.notes, ""]
    yield from _align_columns(format_coefficient_cells(encoder, fit, inference, feature_indices))
    if len(feature_indices) < encoder.feature_count:
        yield f"  The {len(feature_indices):,} most important of {encoder.feature_count:,} features."
    if encoder.classes is not None and len(fit.coef) > 1:
        yield f"  Each class is compared with {encoder.classes[0]}."
    tests = format_wald_cells(encoder, fit, inference)
    if tests["df"]:
        yield from ["", *_align_columns(tests)]


def format_term_tests(encoder: Encoder, fit: FitResult, inference: Inference, top: int) -> Iterator[str]:
    """Yield the notes and the ``top`` most significant tests of an additive model, each part after an empty line."""
    if inference.notes:
        yield from ["", *inference.notes]
    p_values = build_wald_table(encoder, fit)["p_value"]
    tested_count = np.count_nonzero(np.isfinite(p_values))
    rows = np.sort(np.argsort(p_values, kind="stable")[: min(top, tested_count)])
    if len(rows):
        cells = format_wald_cells(encoder, fit, inference)
        yield from ["", *_align_columns({name: [column[row] for row in rows] for name, column in cells.items()})]
        if len(rows) < tested_count:
            yield f"  The {len(rows):,} most significant of {tested_count:,} terms."


def format_coefficient_cells(encoder: Encoder, fit: FitResult, inference: Inference, feature_indices: Array) -> Cells:
    """Return the table of the intercept and ``feature_indices``, reference levels included, in the model's order."""
    rows = list_table_rows(inference, with_references=True)
    is_shown = np.isin(rows.parameters, [*feature_indices, encoder.feature_count])
    rows = TableRows(rows.contrasts[is_shown], rows.parameters[is_shown])
    table = build_coefficient_table(encoder, fit, CONFIDENCE, rows)
    names = [*encoder.display_names, "(intercept)"]
    return {"feature": [names[index] for index in rows.parameters]} | _format_coefficient_columns(table, fit, inference)


def format_wald_cells(encoder: Encoder, fit: FitResult, inference: Inference) -> Cells:
    """Return the table of each category's Wald test, which may have no rows."""
    tests = build_wald_table(encoder, fit, only_categories=True)
    return {
        "Wald test": list(tests["term"]),
        "df": list(map(_format_degrees, tests["df"])),
        "F" if inference.degrees_of_freedom and inference.core is None else "chi2": _format_values(
            tests["statistic"], ".2f"
        ),
        "p": list(map(_format_p_value, tests["p_value"])),
    }


def _format_coefficient_columns(table: Table, fit: FitResult, inference: Inference) -> Cells:
    """Return the cells by heading. Under a log or logit link, the interval is that of the exponential."""
    columns = {"class": list(map(str, table["class"]))} if "class" in table else {}
    coefficients = _format_values(table["coefficient"], "z.6g")
    columns["coefficient"] = list(map(STATUS_LABELS.get, table["status"], coefficients))
    columns["std error"] = _format_values(table["standard_error"], ".4g")
    columns["z" if inference.degrees_of_freedom is None else "t"] = _format_values(table["statistic"], "z.2f")
    columns["p"] = list(map(_format_p_value, table["p_value"]))
    prefix = "exp_" if "exp_coefficient" in table else ""
    lower, upper = table[f"{prefix}lower"], table[f"{prefix}upper"]
    if prefix:
        columns["odds ratio" if fit.link in ("logit", "proportion") else "relativity"] = _format_estimates(
            table["exp_coefficient"], lower, upper
        )
    columns["2.5%"] = _format_estimates(lower, lower, upper)
    columns["97.5%"] = _format_estimates(upper, lower, upper)
    total_name = "exposure" if "exposure" in table else "rows"
    if np.isfinite(table[total_name][table["feature"] != "(intercept)"]).any():
        columns[total_name] = [
            f"{total:,.{0 if total >= 100 else 2}f}".removesuffix(".00") if total >= 0 else ""
            for total in table[total_name]
        ]
    return columns


def _format_values(values: Any, specification: str) -> list[str]:
    return ["" if math.isnan(value) else format(value, specification) for value in values]


def _format_estimates(values: Array, lower: Array, upper: Array) -> list[str]:
    """Format ``values`` to four digits, or to more, up to ten, if two digits of an interval's width need them."""
    with np.errstate(all="ignore"):
        exponents = np.floor(np.log10([np.abs(values), upper - lower]))
        digit_counts = np.nan_to_num(exponents[0] - exponents[1] + 2, posinf=0).clip(4, 10).astype(int)
    return [_format_values([value], f"z.{count}g")[0] for value, count in zip(values, digit_counts, strict=True)]


def _format_p_value(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"<{MIN_SHOWN_P_VALUE:g}" if value < MIN_SHOWN_P_VALUE else f"{value:.2g}"


def _align_columns(columns: Cells) -> Iterator[str]:
    """Yield the lines of a table whose first column is aligned left, and the others right."""
    cells: list[Sequence[str]] = [
        list(map(escape_control_characters, [name, *column])) for name, column in columns.items()
    ]
    name_width, *widths = (min(max(map(len, column)), MAX_NAME_WIDTH) for column in cells)
    for name, *values in zip(*cells, strict=True):
        yield f"  {name:{name_width}}" + "".join(
            f"  {value:>{width}}" for value, width in zip(values, widths, strict=True)
        )
