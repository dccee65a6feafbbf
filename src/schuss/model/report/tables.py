"""The report's tables: source columns, metrics, terms and coefficients."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from schuss.features.encoder import Encoder
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.one_hot import MISSING_LEVEL, OneHotTerm
from schuss.inference.result import Inference
from schuss.inference.summary import Cells, format_coefficient_cells, format_wald_cells
from schuss.model.coefficient_table import select_feature_indices
from schuss.model.explanation.groups import TermGroup
from schuss.model.explanation.importance import RankedGroup
from schuss.model.explanation.margins import build_margin, is_linear_spline
from schuss.model.explanation.shapes import convert_values
from schuss.model.metric_terms import NULL_PREFIX
from schuss.model.metrics import METRIC_LABELS, Metrics
from schuss.plots.figures import shorten_text
from schuss.plots.html import TextColumn
from schuss.training.result import FitResult

MAX_NAME_LENGTH = 60
MAX_LISTED_LEVELS = 4
MAX_COEFFICIENTS = 300
MAX_CLASSES = 10

KIND_LABELS = {
    "number": "number",
    "boolean": "true or false",
    "date": "date",
    "datetime": "date and time",
    "time": "time of day",
    "category": "category",
    "hashed": "category",
    "text": "free text",
}


def format_number(value: float, digit_count: int = 4) -> str:
    """Return significant digits, with no exponent for large values, and a dash for NaN."""
    if math.isnan(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if 10**digit_count <= abs(value) < 1e12 else f"{value:z.{digit_count}g}"


def build_name_column(heading: str, names: Iterable[object]) -> TextColumn:
    """Return a column of the user's text."""
    return TextColumn([heading, *(shorten_text(name, MAX_NAME_LENGTH) for name in names)], True)


def build_number_column(heading: str, values: Iterable[float], digit_count: int = 4) -> TextColumn:
    """Return a column of numbers."""
    return TextColumn([heading, *(format_number(value, digit_count) for value in values)], False)


def build_column_table(groups: Sequence[TermGroup]) -> list[TextColumn]:
    """Return how each source column was read and encoded."""
    columns = [group.terms[0].input_columns[0] for group in groups]
    kinds = [KIND_LABELS[column.kind] + (f" in {column.unit}" if column.unit else "") for column in columns]
    return [
        build_name_column("column", (group.name for group in groups)),
        TextColumn(["read as", *kinds], True),
        TextColumn(["encoding", *("; ".join(map(_describe_term, group.terms)) for group in groups)], True),
    ]


def _describe_term(term: AnyTerm) -> str:
    """Return the term's form, its range or its most common levels, and its treatment of missing values."""
    if term.type_tag == "hashed":
        return f"hashed into {len(term.feature_indices):,} buckets"
    if isinstance(term, OneHotTerm):
        if term.calendar_field:
            return term.calendar_field
        order = np.argsort(np.negative(term.level_weights), kind="stable")[:MAX_LISTED_LEVELS]
        names = [shorten_text(term.levels[index] or "(missing)", 24) for index in order]
        listing = ", ".join(names) + (", ..." if len(term.levels) > len(names) else "")
        return f"{len(term.levels):,} levels: {listing}" + ("; missing is a level" * (MISSING_LEVEL in term.levels))
    margin = build_margin(term)
    is_spline = term.type_tag == "spline" and not is_linear_spline(term)
    if margin.values is None:
        text = "0 or 1"
    else:
        ends = convert_values(term.input_columns[0], margin.values[[0, -1]])
        lower, upper = np.datetime_as_string(ends, "D") if ends.dtype.kind == "M" else map(format_number, ends, (6, 6))
        text = f"curve of {len(margin.values)} knots" if is_spline else "linear"
        if getattr(term, "value_range", ()) is not None:
            text += f", from {lower} to {upper}"
    return text if margin.missing_basis is None else f"{text}; missing has its own effect"


def build_metric_table(metrics: Metrics) -> list[TextColumn]:
    """Return the model's metrics beside the null model's."""
    names = [name for name in METRIC_LABELS if name in metrics]
    null_values = [metrics.get(NULL_PREFIX + name) for name in names]
    columns = [
        TextColumn(["metric", *(METRIC_LABELS[name] for name in names)], True),
        build_number_column("model", (metrics[name] for name in names)),
    ]
    if any(value is not None for value in null_values):
        cells = ("" if value is None else format_number(value) for value in null_values)
        columns.append(TextColumn(["null model", *cells], False))
    return columns


def build_term_table(ranked: Sequence[RankedGroup]) -> list[TextColumn]:
    """Return the columns of `Model.get_term_table`."""
    edf_cells = (format_number(math.nan) if math.isnan(entry.edf) else f"{entry.edf:,.1f}" for entry in ranked)
    return [
        build_name_column("term", (entry.group.name for entry in ranked)),
        build_number_column("importance", (entry.importance for entry in ranked), 3),
        TextColumn(["edf", *edf_cells], False),
    ]


def build_coefficient_table(encoder: Encoder, fit: FitResult) -> tuple[list[TextColumn], list[str]]:
    """Return the coefficients of a model without standard errors, and notes on those that are left out."""
    indices = select_feature_indices(encoder, fit, MAX_COEFFICIENTS)
    columns = [build_name_column("feature", ["(intercept)", *(encoder.display_names[i] for i in indices.tolist())])]
    headings = ["coefficient"] if encoder.classes is None or len(fit.coef) == 1 else encoder.classes[:MAX_CLASSES]
    for output, heading in enumerate(headings):
        values = [fit.intercept[output], *fit.coef[output, indices]]
        columns.append(build_number_column(shorten_text(heading, 16), values))
    notes = _describe_selection(len(indices), encoder)
    if len(fit.coef) > MAX_CLASSES:
        notes.append(f"The first {MAX_CLASSES} of {len(fit.coef):,} classes.")
    return columns, notes


def build_inference_table(encoder: Encoder, fit: FitResult, inference: Inference) -> tuple[list[TextColumn], list[str]]:
    """Return the coefficients with their errors, tests and intervals, and notes on how to read them."""
    indices = select_feature_indices(encoder, fit, max(MAX_COEFFICIENTS // len(fit.coef), 1))
    cells = format_coefficient_cells(encoder, fit, inference, indices)
    notes = _describe_selection(len(indices), encoder)
    notes += [f"The interval is that of the {heading}." for heading in ("odds ratio", "relativity") if heading in cells]
    if encoder.classes is not None and len(fit.coef) > 1:
        notes.append(f"Each class is compared with {shorten_text(encoder.classes[0], MAX_NAME_LENGTH)}.")
    return _convert_cells(cells), notes


def build_wald_table(encoder: Encoder, fit: FitResult, inference: Inference) -> list[TextColumn]:
    """Return each category's Wald test, or no columns if there is none."""
    cells = format_wald_cells(encoder, fit, inference)
    return _convert_cells(cells) if cells["df"] else []


def _convert_cells(cells: Cells) -> list[TextColumn]:
    """Return formatted columns, of which the first, and any of classes, hold the user's text."""
    return [
        build_name_column(heading, column)
        if index == 0 or heading == "class"
        else TextColumn([heading, *column], False)
        for index, (heading, column) in enumerate(cells.items())
    ]


def _describe_selection(shown_count: int, encoder: Encoder) -> list[str]:
    """Return a note if the table leaves out some features."""
    note = f"The {shown_count:,} most important of {encoder.feature_count:,} features."
    return [note] if shown_count < encoder.feature_count else []
