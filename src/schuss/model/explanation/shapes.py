"""The panels of `Model.plot_terms`: each term's effects, less their mean over the training rows."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from schuss.data.blocks import Array, Block
from schuss.data.device import to_scipy_or_numpy
from schuss.errors import OptionError, format_suggestion
from schuss.features.column_schema import ColumnSchema
from schuss.features.encoder import Encoder
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.hashed import HashedTerm
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.pair import PairTerm
from schuss.inference.result import Status
from schuss.io.parsing.dates import SECONDS_PER_YEAR
from schuss.model.explanation.groups import TermGroup, find_features, get_feature_moments
from schuss.model.explanation.importance import RankedGroup, rank_groups
from schuss.model.explanation.intervals import compute_half_widths
from schuss.model.explanation.margins import (
    MISSING_LABEL,
    Margin,
    build_margin,
    is_linear_basis,
    is_linear_spline,
    subdivide_margin,
)
from schuss.options import POSITIVE_INTEGER, check_value
from schuss.plots.figures import COLORS, create_panels, shorten_text
from schuss.plots.terms import Curve, Estimates, HeatMap, HeatMapAxis, Levels, TermPanel, draw_term
from schuss.plots.ticks import format_distinct_values, format_tick
from schuss.training.result import FitResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from schuss.plots.figures import AxesLike

MAX_LEVELS = 20
MAX_COMPLETE_LEVELS = 24
"""A panel has all levels up to this many, such as the hours of a day, and otherwise the `MAX_LEVELS` most common."""

MAX_HEAT_MAP_LEVELS = 16
MAX_PLOTTED_TERMS = 100
MAX_TITLE_LENGTH = 42
ROW_PADDING = 0.1  # inches

SCORE_FORMATS = {"log": "log {}", "log_target": "log {}", "log1p_target": "log(1 + {})", "proportion": "log odds of {}"}

MIN_RELATIVE_EXTENT = 0.05
"""An axis spans at least this fraction of the largest importance around 0, so that a negligible term looks flat."""

MIN_CELL_ROW_COUNT = 1.0
"""A cell of a heat map with less training weight than this many average rows is left gray."""


def plot_terms(
    encoder: Encoder,
    fit: FitResult,
    sample: Block | None,
    terms: str | Sequence[str] | None,
    top: int,
    ax: "AxesLike",
) -> "Figure":
    """Return the figure of `Model.plot_terms`."""
    check_value("top", top, POSITIVE_INTEGER)
    ranked = rank_groups(encoder, fit, top) if terms is None else _select_groups(rank_groups(encoder, fit), terms)
    if not 0 < len(ranked) <= MAX_PLOTTED_TERMS:
        raise OptionError(f"plot_terms draws 1 to {MAX_PLOTTED_TERMS} terms, not {len(ranked):,}. Set terms or top.")
    panels = TermPanelBuilder(encoder, fit, sample).build_panels(ranked)
    figure, axes = create_panels(len(panels), ax, column_count=2 if len(panels) == 4 else min(len(panels), 3))
    if ax is None:
        figure.set_layout_engine("constrained", h_pad=ROW_PADDING)
    for panel_axes, panel in zip(axes, panels, strict=True):
        draw_term(panel_axes, panel)
    return figure


def _select_groups(ranked: Sequence[RankedGroup], terms: str | Sequence[str]) -> list[RankedGroup]:
    """Return the groups that ``terms`` names, in its order."""
    by_name = {entry.group.name: entry for entry in ranked}
    names = [terms] if isinstance(terms, str) else list(terms)
    for name in names:
        if name not in by_name:
            raise OptionError(f"The model has no term {name!r}. {format_suggestion(str(name), by_name)}")
    return [by_name[name] for name in names]


class TermPanelBuilder:
    """Evaluates the terms of a model. ``sample`` gives the density of a linear term, which no fit stores."""

    def __init__(self, encoder: Encoder, fit: FitResult, sample: Block | None) -> None:
        self._encoder = encoder
        self._fit = fit
        self._sample_rows = None if sample is None else to_scipy_or_numpy(sample.X)
        self._moments = get_feature_moments(encoder, fit)
        self._outputs = slice(len(COLORS))
        classes = encoder.classes
        is_multiclass = classes is not None and len(fit.coef) > 1
        labels = list(classes[self._outputs]) if classes is not None and is_multiclass else []
        self._output_labels = [shorten_text(label, 14) for label in labels]

    def build_panels(self, ranked: Sequence[RankedGroup]) -> list[TermPanel]:
        """Return a panel for each term of each group."""
        effect_label = f"effect on {describe_score(self._encoder, self._fit, 18)}"
        min_extent = MIN_RELATIVE_EXTENT * np.nan_to_num([entry.importance for entry in ranked]).max(initial=0)
        panels = []
        for group, importance, _ in ranked:
            for label, shape in self._iterate_shapes(group):
                title = shorten_text(label, MAX_TITLE_LENGTH)
                if np.isfinite(importance) and len(group.terms) <= 1:
                    suffix = f"(importance {format_tick(float(f'{importance:.3g}'))})"
                    title += f" {suffix}" if len(title + suffix) <= MAX_TITLE_LENGTH else f"\n{suffix}"
                panels.append(TermPanel(title, shape, effect_label, self._output_labels, min_extent))
        return panels

    def _iterate_shapes(self, group: TermGroup) -> Iterator[tuple[str, Curve | Levels | HeatMap]]:
        for term in group.terms or [self._build_array_term(group)]:
            if isinstance(term, HashedTerm):
                yield term.label, self._build_bucket_levels(term)
            elif isinstance(term, PairTerm):
                yield term.label, self._build_heat_map(term)
            elif (margin := build_margin(term)).values is None:
                yield term.label, self._build_levels(term, margin)
            elif len(margin.values) <= 2 and not (is_linear_basis(term) or is_linear_spline(term)):
                labels = format_distinct_values(convert_values(term.input_columns[0], margin.values))
                yield term.label, self._build_levels(term, margin._replace(labels=labels))
            else:
                yield term.label, self._build_curve(term, margin)

    def _build_array_term(self, group: TermGroup) -> NumericTerm:
        """Return a term for a column of an array: over the sample's range, or else two standard deviations."""
        (index,) = group.feature_indices.tolist()
        mean = self._moments.mean[index]
        half_range = 2 * np.nan_to_num(np.sqrt(self._moments.variance[index]), nan=0.5)
        values = self._get_sample_values(index)
        value_range = (mean - half_range, mean + half_range) if values is None else (values.min(), values.max())
        return NumericTerm(ColumnSchema(group.name, "number"), [index], mean, value_range)

    def _get_sample_values(self, feature_index: int) -> Array | None:
        if self._sample_rows is None:
            return None
        column = self._sample_rows[:, [feature_index]]
        return np.asarray(column.toarray() if sparse.issparse(column) else column, float).ravel()

    def _estimate_effects(self, term: AnyTerm, basis: sparse.csr_array, fractions: Array | None) -> Estimates:
        """Return the centered effects of the rows of ``basis``, which hold the term's features."""
        indices = np.asarray(term.feature_indices, np.intp)
        mean = self._moments.mean[indices]
        coef = self._fit.coef[self._outputs, indices]
        effects = (basis @ coef.T - mean @ coef.T).T
        return Estimates(effects, self._compute_half_widths(term, basis, mean), fractions)

    def _compute_half_widths(self, term: AnyTerm, basis: sparse.csr_array, mean: Array) -> Array | None:
        half_widths = compute_half_widths(self._fit, term, basis, mean)
        return None if half_widths is None else half_widths[self._outputs]

    def _get_fractions(self, term: AnyTerm, basis: sparse.csr_array) -> Array:
        """Return the fraction of the training weight at each point of a basis of indicators or B-splines."""
        fractions: Array = basis @ self._moments.mean[list(term.feature_indices)]
        return fractions

    def _build_curve(self, term: AnyTerm, margin: Margin) -> Curve:
        if is_linear_spline(term):
            margin = subdivide_margin(margin)
        assert margin.values is not None
        fractions = None
        if not (is_linear_basis(term) or is_linear_spline(term)):
            fractions = self._get_fractions(term, margin.basis)
        elif (values := self._get_sample_values(term.feature_indices[0])) is not None:
            if is_linear_spline(term):
                values = values * margin.values[0] + (1 - values) * margin.values[-1]
            if margin.missing_basis is not None:
                values = values[self._get_sample_values(term.feature_indices[-1]) == 0]
            nearest_points = np.searchsorted((margin.values[1:] + margin.values[:-1]) / 2, values)
            fractions = np.bincount(nearest_points, minlength=len(margin.values)) / max(len(values), 1)
        missing = None if margin.missing_basis is None else self._estimate_effects(term, margin.missing_basis, None)
        (column,) = term.input_columns
        estimates = self._estimate_effects(term, margin.basis, fractions)
        return Curve(describe_axis(column), convert_values(column, margin.values), estimates, missing)

    def _build_levels(self, term: AnyTerm, margin: Margin) -> Levels:
        basis, labels = _append_missing_point(margin)
        fractions = self._get_fractions(term, basis)
        if isinstance(term, NumericTerm) and is_linear_basis(term):  # a boolean, imputed with its mean
            present_fraction = 1 - self._moments.mean[list(term.feature_indices[1:])].sum()
            true_fraction = term.fill_value * present_fraction
            fractions = np.array([present_fraction - true_fraction, true_fraction, 1 - present_fraction])[: len(labels)]
        is_finite = basis @ find_features(self._fit, Status.INFINITE)[list(term.feature_indices)] == 0
        candidates = np.flatnonzero(is_finite) if is_finite.any() else np.arange(len(labels))
        max_count = len(candidates) if len(candidates) <= MAX_COMPLETE_LEVELS else MAX_LEVELS
        shown = candidates[_find_largest(fractions[candidates], max_count)]
        estimates = self._estimate_effects(term, basis[shown], fractions[shown])
        note = ""
        if len(shown) < len(candidates):
            note = f"{len(shown)} most common of {len(labels):,} levels"
        elif len(shown) < len(labels):
            note = f"{len(labels) - len(shown)} more: no finite estimate"
        levels = Levels([labels[index] for index in shown], estimates, note)
        return levels if margin.is_ordered else _sort_levels(levels)

    def _build_bucket_levels(self, term: HashedTerm) -> Levels:
        """Return the most important words or hash buckets, each with the effect of its presence."""
        indices = np.asarray(term.feature_indices, np.intp)
        coef = self._fit.coef[self._outputs][:, indices]
        variance = np.nan_to_num(self._moments.variance[indices], nan=1.0)
        shown = _find_largest(np.square(coef).sum(axis=0) * variance, MAX_LEVELS)
        basis = sparse.eye_array(len(indices), format="csr")[shown]
        half_widths = self._compute_half_widths(term, basis, np.zeros(len(indices)))
        estimates = Estimates(coef[:, shown], half_widths, self._moments.mean[indices[shown]])
        names = [self._encoder.display_names[index] for index in indices[shown]]
        labels = [name.removeprefix(term.label).removeprefix(" has ") for name in names]
        return _sort_levels(Levels(labels, estimates, f"{len(shown)} most important of {len(indices):,} buckets"))

    def _build_heat_map(self, pair: PairTerm) -> HeatMap:
        """Return the surface of the output in which it varies most."""
        indices = np.asarray(pair.feature_indices, np.intp)
        mean = self._moments.mean[indices]
        coef = self._fit.coef[self._outputs][:, indices]
        coef_offsets = coef @ mean
        cell_fractions = (
            None if is_linear_basis(pair.first) or is_linear_basis(pair.second) else mean.reshape(pair.shape)
        )
        first_axis, first_basis = _build_heat_map_axis(pair.first, cell_fractions, 1)
        second_axis, second_basis = _build_heat_map_axis(pair.second, cell_fractions, 0)
        surfaces = np.array([first_basis @ values.reshape(pair.shape) @ second_basis.T for values in coef])
        surfaces -= coef_offsets[:, None, None]
        output = int(surfaces.std(axis=(1, 2)).argmax())
        is_empty = np.zeros(surfaces.shape[1:], bool)
        if cell_fractions is not None:
            is_empty = first_basis @ cell_fractions @ second_basis.T * self._fit.row_count < MIN_CELL_ROW_COUNT
        if second_axis.is_numeric and not first_axis.is_numeric:  # levels are easier to read down the side
            return HeatMap(second_axis, first_axis, surfaces[output], is_empty, output)
        return HeatMap(first_axis, second_axis, surfaces[output].T, is_empty.T, output)


def _build_heat_map_axis(term: AnyTerm, cell_fractions: Array | None, other_axis: int) -> tuple[HeatMapAxis, Array]:
    """Return one margin of a pair, limited to its most common levels, and its basis as an array."""
    margin = subdivide_margin(build_margin(term)) if is_linear_spline(term) else build_margin(term)
    (column,) = term.input_columns
    if margin.values is not None:
        margin = margin._replace(labels=format_distinct_values(convert_values(column, margin.values)))
    basis, labels = _append_missing_point(margin)
    if margin.values is not None:
        spacings = np.diff(margin.values)
        is_uneven = len(spacings) > 1 and spacings.max() > 2 * spacings.min()
        return HeatMapAxis(describe_axis(column) + " (uneven scale)" * int(is_uneven), labels, True), basis.toarray()
    weights = np.asarray(getattr(term, "level_weights", np.ones(basis.shape[1])))
    if cell_fractions is not None:
        weights = cell_fractions.sum(axis=other_axis)
    shown = _find_largest(basis @ weights, MAX_COMPLETE_LEVELS if margin.is_ordered else MAX_HEAT_MAP_LEVELS)
    label = shorten_text(term.label, 24) + (f" ({len(shown)} of {len(labels):,})" if len(shown) < len(labels) else "")
    is_thinned = margin.is_ordered and len(shown) == len(labels) > MAX_HEAT_MAP_LEVELS
    return HeatMapAxis(label, [labels[index] for index in shown], is_thinned), basis[shown].toarray()


def describe_score(encoder: Encoder, fit: FitResult, max_name_length: int) -> str:
    """Return what the score measures, such as "log odds of yes"."""
    if encoder.classes is None:
        name = shorten_text(encoder.target_name, max_name_length)
        return SCORE_FORMATS.get(fit.link, "{}").format(name)
    if len(fit.coef) > 1:
        return "class score"
    return f"{'log odds' if fit.link == 'logit' else 'score'} of {describe_second_class(encoder, max_name_length)}"


def describe_second_class(encoder: Encoder, max_length: int) -> str:
    """Return the second class's label, after the target's name if it is a number or a boolean."""
    assert encoder.classes is not None
    label = encoder.classes[1]
    if encoder.classes.dtype.kind in "biuf":
        label = f"{encoder.target_name}={str(label).removesuffix('.0')}"
    return shorten_text(label, max_length)


def describe_axis(column: ColumnSchema) -> str:
    """Return a column's name, with its unit."""
    unit = "hours" if column.kind == "time" else column.unit
    return shorten_text(column.name, 28) + (f" ({shorten_text(unit, 10)})" if unit else "")


def convert_values(column: ColumnSchema, values: Array) -> Array:
    """Return the values of a date's trend, which are years since 1970, as dates, and any others unchanged."""
    if column.kind not in ("date", "datetime"):
        return values
    return np.round(values * SECONDS_PER_YEAR).astype("datetime64[s]")


def _append_missing_point(margin: Margin) -> tuple[sparse.csr_array, list[str]]:
    """Return the basis and the labels of a margin of levels, with a missing value as the last."""
    assert margin.labels is not None
    if margin.missing_basis is None:
        return margin.basis, margin.labels
    return sparse.vstack([margin.basis, margin.missing_basis], format="csr"), [*margin.labels, MISSING_LABEL]


def _find_largest(values: Array, count: int) -> Array:
    """Return the indices of the ``count`` largest values, in increasing order."""
    return np.sort(np.argsort(-values, kind="stable")[:count])


def _sort_levels(levels: Levels) -> Levels:
    """Return the levels by decreasing effect on the last output."""
    order = np.argsort(-levels.estimates.effects[-1], kind="stable")
    estimates = Estimates(*(None if array is None else array[..., order] for array in levels.estimates))  # type: ignore[arg-type]
    return Levels([levels.labels[index] for index in order], estimates, levels.note)
