"""Assemble a model's report: one HTML file that runs no script and makes no request."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import schuss
from schuss.data.blocks import Block
from schuss.errors import DataWarning, OptionError, format_option
from schuss.features.matrices import InputData
from schuss.features.targets import VectorArgument
from schuss.io.replay import make_replayable
from schuss.model import diagnostics, summary
from schuss.model.explanation.groups import TermGroup, build_feature_group, build_term_groups, get_terms
from schuss.model.explanation.importance import RankedGroup, rank_groups
from schuss.model.explanation.shapes import TermPanelBuilder, describe_score, describe_second_class
from schuss.model.metrics import Metrics
from schuss.model.predictor import Predictor
from schuss.model.report import outcomes, tables
from schuss.model.report.comparisons import ColumnComparison, build_column_decoder, build_feature_map, compare_rows
from schuss.model.report.grouped_sums import GroupedSums
from schuss.plots import calibration, html
from schuss.plots.figures import create_panels, render_figure, shorten_text
from schuss.plots.terms import HeatMap, draw_term
from schuss.plots.ticks import format_distinct_values

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PLOTTED_TERMS = 18
MAX_COMPARED_COLUMNS = 15
MAX_TABLE_ROWS = 500
MAX_OPEN_TABLE_ROWS = 50
"""A longer table is collapsed until it is clicked."""

CALIBRATION_GROUP_COUNT = 10

STYLE = """
body { max-width: 76rem }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; padding-bottom: .2rem; border-bottom: 1px solid #888 }
h3 { font-size: 1rem; margin: 1rem 0 .3rem }
p, dl { max-width: 52rem }
nav a { margin-right: 1rem; display: inline-block; color: #005a8c }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1.2rem; margin: .5rem 0 }
dt { color: #555 }
dd { margin: 0 }
summary { cursor: pointer; color: #005a8c; margin: .5rem 0 }
.warning { background: #fff4e0; border-left: 4px solid #d55e00; padding: .5rem .8rem; color: #1a1a1a }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: 1rem;
  margin: 1rem 0 }
.panels img { width: 100%; break-inside: avoid }
.metrics { display: flex; flex-wrap: wrap; gap: 0 3rem }
#columns td:last-child { white-space: normal; min-width: 10rem }
footer { margin-top: 2rem; color: #666; font-size: .8rem }
@media (max-width: 50rem) { body { font-size: 14px } table { font-size: .75rem } }
"""


class ReportRows(NamedTuple):
    """The rows of a report: what they are, such as "1,000 training rows", and the model's results on them."""

    description: str
    metrics: Metrics | None
    anomalies: list[str]
    by_prediction: GroupedSums
    by_column: list[ColumnComparison]


@dataclass(frozen=True, eq=False)
class Report:
    """The state of a model that its report describes. ``sample`` holds training rows, if they are in memory."""

    family: str
    predictor: Predictor
    sample: Block | None
    validation_metrics: Metrics | None

    def render_html(
        self, data: InputData, target: VectorArgument, weight: VectorArgument, label: str, options: Mapping[str, Any]
    ) -> str:
        """Return the document. The arguments are those of `Model.save_report`."""
        if data is None and (target is not None or weight is not None or options):
            raise OptionError(f"{format_option('target')} and the options for reading rows need the rows as data.")
        rows = self._measure_sample() if data is None else self._measure_rows(data, target, weight, label, options)
        # The reader's browser draws the text, in fonts that Matplotlib need not have.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            sections = {
                ("model", "What was fitted"): self._render_fit(),
                ("metrics", "Metrics"): self._render_metrics(rows),
                ("calibration", "Calibration"): self._render_calibration(rows),
                ("terms", "Terms"): self._render_terms(),
                ("coefficients", "Coefficients"): self._render_coefficients(),
                ("actual", "Actual against expected"): self._render_comparisons(rows),
                ("columns", "How each column was read"): self._render_columns(),
            }
            bodies = {key: body for key, parts in sections.items() if (body := "\n".join(parts))}
        links = "".join(f'<a href="#{anchor}">{heading}</a> ' for anchor, heading in bodies)
        parts = [f"<nav>{links}</nav>"]
        parts += [f'<section id="{key[0]}"><h2>{key[1]}</h2>\n{body}\n</section>' for key, body in bodies.items()]
        parts.append(f"<footer>Written by schuss {schuss.__version__}.</footer>")
        return html.render_document(summary.format_headline(*self.predictor[:2]), "\n".join(parts), STYLE)

    @cached_property
    def _ranked_groups(self) -> list[RankedGroup]:
        """The most important terms, or none for a family whose score is not their sum."""
        return [] if self.family == "mlp" else rank_groups(self.predictor.encoder, self.predictor.fit, MAX_TABLE_ROWS)

    def _list_groups(self) -> list[TermGroup]:
        """Return the source columns by importance, or else in their order."""
        encoder = self.predictor.encoder
        if self._ranked_groups:
            return [entry.group for entry in self._ranked_groups]
        if get_terms(encoder):
            return build_term_groups(encoder)
        return [build_feature_group(encoder, i) for i in range(min(encoder.feature_count, MAX_COMPARED_COLUMNS))]

    def _measure_rows(
        self, data: InputData, target: VectorArgument, weight: VectorArgument, label: str, options: Mapping[str, Any]
    ) -> ReportRows:
        """Read ``data`` twice: for the metrics, whose warnings go into the report, and for the comparisons."""
        predictor = self.predictor
        decoders = list(filter(None, map(build_column_decoder, self._list_groups())))[:MAX_COMPARED_COLUMNS]
        map_features = build_feature_map(decoders, predictor.encoder.feature_count)
        with contextlib.ExitStack() as stack:
            if options.get("cluster") is None:
                data = make_replayable(data, stack)
            caught = stack.enter_context(warnings.catch_warnings(record=True, action="always", category=DataWarning))
            metrics = predictor.evaluate_rows(data, target, weight, options)
            anomalies = [str(warning.message) for warning in caught if warning.category is DataWarning]
            batches = predictor.score_rows(
                data, options, labeled=True, target=target, weight=weight, map_features=map_features
            )
            blocks = ((batch.block, scores) for batch, scores in batches)
            by_prediction, by_column, row_count = compare_rows(predictor.encoder, predictor.fit, decoders, blocks)
        return ReportRows(
            diagnostics.describe_rows(row_count, row_count, label), metrics, anomalies, by_prediction, by_column
        )

    def _measure_sample(self) -> ReportRows | None:
        """Return the comparisons on the sample of training rows, or None if there is none."""
        if self.sample is None:
            return None
        encoder, fit = self.predictor[:2]
        decoders = list(filter(None, map(build_column_decoder, self._list_groups())))[:MAX_COMPARED_COLUMNS]
        sample = self.sample
        decoded = build_feature_map(decoders, encoder.feature_count)(sample.X)
        block = Block(decoded, sample.target, sample.weight, sample.offset)
        scores = self.predictor.score_block(sample)
        by_prediction, by_column, _ = compare_rows(encoder, fit, decoders, [(block, scores)])
        return ReportRows(diagnostics.describe_training_sample(sample, fit), None, [], by_prediction, by_column)

    def _render_fit(self) -> Iterator[str]:
        encoder, fit = self.predictor[:2]
        lines = [("family", self.family), *summary.describe_training(encoder, fit, None)]
        items = (f"<dt>{html.escape_text(label)}</dt><dd>{html.escape_text(text)}</dd>" for label, text in lines)
        yield f"<dl>{''.join(items)}</dl>"

    def _render_metrics(self, rows: ReportRows | None) -> Iterator[str]:
        metric_sets = {}
        if self.validation_metrics:
            row_count = int(self.validation_metrics["rows"])
            metric_sets[diagnostics.describe_rows(row_count, row_count, "validation")] = self.validation_metrics
        if rows and rows.metrics:
            metric_sets[rows.description] = rows.metrics
        if not metric_sets:
            yield _render_warning(
                "There are no metrics on held-out rows. Give the report labeled rows that training did not see, "
                f"or train with {format_option('validation')}."
            )
            return
        if not self.validation_metrics and rows and rows.description.endswith(" training rows"):
            yield _render_warning(
                "These metrics are on the training rows, so they overstate the accuracy on new rows. "
                f"Train with {format_option('validation')}, or give the report rows that training did not see."
            )
        blocks = (
            f"<div><h3>On {html.escape_text(name)}</h3>{html.render_table(tables.build_metric_table(metrics))}</div>"
            for name, metrics in metric_sets.items()
        )
        yield f'<div class="metrics">{"".join(blocks)}</div>'
        yield _render_paragraph("The null model is the best constant on the training rows.")
        yield from map(_render_warning, rows.anomalies if rows else ())

    def _render_calibration(self, rows: ReportRows | None) -> Iterator[str]:
        if rows is None:
            yield _render_paragraph("Give the report labeled rows to compare actual with expected values.")
            return
        encoder, fit = self.predictor[:2]
        quantity = outcomes.describe_quantity(encoder, fit)
        groups = rows.by_prediction.merge_adjacent(CALIBRATION_GROUP_COUNT)
        means = groups.compute_means()
        panels: dict[str, Callable[[Axes], None]] = {}
        if outcomes.is_expectation_predicted(fit):
            panels["Calibration"] = partial(
                calibration.draw_calibration, means=means, quantity=quantity, title="Calibration"
            )
        panels["Lift"] = partial(
            calibration.draw_group_means,
            means=means,
            labels=format_distinct_values(groups.keys),
            is_ordered=True,
            x_label="mean prediction in each group",
            quantity=quantity,
            title="Lift",
        )
        is_binary = encoder.classes is not None and len(encoder.classes) == 2
        if (is_binary or fit.link in ("log", "proportion")) and means.actual.any():
            panels["Cumulative gains"] = partial(
                calibration.draw_gains,
                means=rows.by_prediction.merge_adjacent(200).compute_means(),
                weight_name="exposure" if outcomes.has_exposure(encoder, fit) else "rows",
                quantity=describe_second_class(encoder, 18) if is_binary else shorten_text(encoder.target_name, 18),
                title="Cumulative gains",
            )
        yield _render_paragraph(
            f"On {rows.description}, ranked by prediction and split into {len(groups.keys)} groups. A vertical line is "
            "a 95% interval: where it misses the expected value, the model is biased for that group."
        )
        yield _render_panels(panels.items())

    def _render_terms(self) -> Iterator[str]:
        if not self._ranked_groups:
            return
        encoder, fit = self.predictor[:2]
        plotted = [entry for entry in self._ranked_groups if entry.importance != 0][:MAX_PLOTTED_TERMS]
        panels = TermPanelBuilder(encoder, fit, self.sample).build_panels(plotted)
        text = (
            f"Each term's effect on the score ({describe_score(encoder, fit, 60)}), relative to its mean over the "
            "training rows. Its importance is the standard deviation of that effect, and edf its effective degrees of "
            "freedom. Gray bars show where the training rows are; a gray cell has almost none. "
            "Each panel has its own scale."
        )
        if any(not isinstance(shape, HeatMap) and shape.estimates.half_widths is not None for _, shape, *_ in panels):
            text += " Bands and lines are pointwise 95% intervals"
            if fit.inference is not None:
                text += f" ({fit.inference.label})"
            elif fit.additive is not None:
                text += f" (Bayesian{', conditional on the selected pairs' * fit.additive.has_selected_pairs})"
            text += "."
        if len(plotted) < len(self._ranked_groups):
            text += f" The {len(plotted)} most important terms are drawn."
        yield _render_paragraph(text)
        descriptions = ("The effect of " + panel.title.replace("\n", " ") for panel in panels)
        yield _render_panels(zip(descriptions, (partial(draw_term, panel=panel) for panel in panels), strict=True))
        yield _render_long_table(tables.build_term_table(self._ranked_groups), [], "terms")
        if fit.additive is not None and fit.inference is not None:
            yield from map(_render_warning, fit.inference.notes)
            yield _render_paragraph(
                "A Wald test asks whether a term is 0. A pair that the data selected has no p-value."
            )
            yield _render_long_table(tables.build_wald_table(encoder, fit, fit.inference), [], "tests")

    def _render_coefficients(self) -> Iterator[str]:
        if self.family != "linear":
            return
        encoder, fit = self.predictor[:2]
        if fit.inference is None:
            yield _render_paragraph(f"For standard errors and intervals, train with {format_option('covariance')}.")
            yield _render_long_table(*tables.build_coefficient_table(encoder, fit), "coefficients")
            return
        yield _render_paragraph(f"Standard errors: {fit.inference.label}. The intervals are 95%.")
        yield from map(_render_warning, fit.inference.notes)
        yield _render_long_table(*tables.build_inference_table(encoder, fit, fit.inference), "coefficients")
        if test_columns := tables.build_wald_table(encoder, fit, fit.inference):
            yield _render_paragraph("A Wald test asks whether any of a category's levels differ.")
            yield _render_long_table(test_columns, [], "tests")

    def _render_comparisons(self, rows: ReportRows | None) -> Iterator[str]:
        if rows is None or not rows.by_column:
            return
        quantity = outcomes.describe_quantity(*self.predictor[:2])
        yield _render_paragraph(
            f"On {rows.description}, grouped by one column at a time. The expected value includes every term. A gap "
            "beyond the 95% intervals is an effect that the model misses. Gray bars show each group's weight."
        )
        yield _render_panels(
            (
                f"Actual against expected by {name}",
                partial(
                    calibration.draw_group_means,
                    means=means,
                    labels=labels,
                    is_ordered=is_ordered,
                    x_label=x_label,
                    quantity=quantity,
                    title=shorten_text(name, 40),
                ),
            )
            for name, x_label, labels, is_ordered, means in rows.by_column
        )

    def _render_columns(self) -> Iterator[str]:
        encoder = self.predictor.encoder
        if get_terms(encoder):
            groups = [group for group in build_term_groups(encoder) if len(group.terms[0].input_columns) == 1]
            yield _render_long_table(tables.build_column_table(groups[:MAX_TABLE_ROWS]), [], "columns")
        else:
            yield _render_paragraph(f"{encoder.feature_count:,} numeric columns were taken by position, unchanged.")
        yield from map(_render_paragraph, encoder.notes)


def _render_paragraph(text: str) -> str:
    return f"<p>{html.escape_text(text)}</p>"


def _render_warning(text: str) -> str:
    return f'<p class="warning">{html.escape_text(text)}</p>'


def _render_long_table(columns: Sequence[html.TextColumn], notes: Sequence[str], noun: str) -> str:
    """Return a table, which is collapsed if it has more than `MAX_OPEN_TABLE_ROWS` rows."""
    table = html.render_table(columns, notes)
    row_count = len(columns[0].cells) - 1
    if row_count <= MAX_OPEN_TABLE_ROWS:
        return table
    return f"<details><summary>Table of {row_count:,} {noun}</summary>{table}</details>"


def _render_panels(panels: Iterable[tuple[str, Callable[["Axes"], None]]]) -> str:
    """Return a grid with an image for each description and drawing function, so that it reflows on a phone."""
    images = []
    for description, draw_panel in panels:
        figure, (ax,) = create_panels(1, None, 1)
        draw_panel(ax)
        images.append(html.render_image(html.SvgImage(description, render_figure(figure, "svg"))))
    return f'<div class="panels">{"".join(images)}</div>'
