"""The base class of the experiments' results: a table that can be displayed, plotted and saved."""

import itertools
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from schuss.archive import FilePath, write_atomically
from schuss.data.blocks import Array
from schuss.errors import escape_control_characters
from schuss.experiments.options import infer_output_format
from schuss.plots.html import SvgImage, TextColumn, render_fragment, render_page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from schuss.plots.figures import AxesLike

MAX_REPORT_ROWS = 1000
MAX_REPORT_COLUMNS = 60

MAX_CELL_VALUES = 4
"""The number of values displayed in a cell that has one for each row of a batch."""

STANDARDIZED_NOTE = "All figures are for standardized data."


def make_column(values: Sequence[object]) -> Array:
    """Return ``values`` as a numeric array if they are all numbers, and otherwise as a vector of objects."""
    if all(isinstance(value, numbers.Real) for value in values):
        return np.array(values)
    return np.fromiter(values, object, len(values))


class Experiment(ABC):
    """A table, with a title and notes on how to read it.

    Attributes
    ----------
    table : dict
        Columns by name. ``pandas.DataFrame(result.table)`` works.
    """

    max_shown_rows = 40
    max_shown_columns = 18

    def __init__(self, title: str, table: dict[str, Array], notes: Sequence[str]) -> None:
        self.title = title
        self.table = table
        self.notes = list(notes)

    @abstractmethod
    def plot(self, *, ax: "AxesLike" = None) -> "Figure":
        """Return a Matplotlib figure, drawn in ``ax`` if that is given."""

    def save(self, path: FilePath, **plot_options: Any) -> None:
        """Write, by the extension of ``path``: the plot as PNG or SVG, the whole table as CSV, or an HTML report.

        The report is one file, with no scripts. ``plot_options`` are those of `plot`.
        """
        file_format = infer_output_format(path)
        with write_atomically(path) as file:
            if file_format == "csv":
                self._write_csv(file)
            elif file_format == "html":
                file.write(self._render_report(plot_options).encode())
            else:
                from schuss.plots.figures import render_figure

                file.write(render_figure(self.plot(**plot_options), file_format))

    def __repr__(self) -> str:
        columns, notes = self._format_table(self.max_shown_rows, self.max_shown_columns)
        padded_columns = []
        for cells, is_left_aligned in columns:
            width = max(map(len, cells))
            padded_columns.append([cell.ljust(width) if is_left_aligned else cell.rjust(width) for cell in cells])
        lines = [escape_control_characters(self.title), ""]
        lines += ["  ".join(cells).rstrip() for cells in zip(*padded_columns, strict=True)]
        lines += ["", *map(escape_control_characters, notes)]
        return "\n".join(lines).rstrip()

    def _repr_html_(self) -> str:
        columns, notes = self._format_table(self.max_shown_rows, self.max_shown_columns)
        return render_fragment(self.title, columns, notes)

    def _generate_report_figures(self, **plot_options: Any) -> Iterator[tuple[str, "Figure"]]:
        """Yield the report's figures, each after its description."""
        yield self.title, self.plot(**plot_options)

    def _render_report(self, plot_options: dict[str, Any]) -> str:
        from schuss.plots.figures import render_figure

        figures = self._generate_report_figures(**plot_options)
        images = [SvgImage(description, render_figure(figure, "svg")) for description, figure in figures]
        columns, notes = self._format_table(MAX_REPORT_ROWS, MAX_REPORT_COLUMNS)
        return render_page(self.title, columns, notes, images)

    def _get_displayed_table(self) -> dict[str, Array]:
        """Return the table that is printed and reported."""
        return self.table

    def _format_table(self, max_rows: int, max_columns: int) -> tuple[list[TextColumn], list[str]]:
        """Return the first rows and columns as text, and the notes, with one more if the table is truncated."""
        table = self._get_displayed_table()
        columns = []
        for name, values in itertools.islice(table.items(), max_columns):
            digit_count = 3 if name == "seconds" or name.endswith("_std") else 6
            cells = [escape_control_characters(name), *(_format_cell(cell, digit_count) for cell in values[:max_rows])]
            columns.append(TextColumn(cells, is_left_aligned=all(isinstance(cell, str) for cell in values)))
        row_count = len(next(iter(table.values())))
        truncations = []
        if row_count > max_rows:
            truncations.append(f"{max_rows:,} of {row_count:,} rows")
        if len(table) > max_columns:
            truncations.append(f"{max_columns:,} of {len(table):,} columns")
        if not truncations:
            return columns, self.notes
        return columns, [*self.notes, f"Truncated to the first {' and '.join(truncations)}; CSV output is complete."]

    def _write_csv(self, file: BinaryIO) -> None:
        from schuss.io.arrow import to_string_array
        from schuss.io.csv_writer import format_csv_header, format_csv_rows

        columns = []
        for values in self.table.values():
            if values.dtype.kind in "if":
                columns.append(values)
            else:
                columns.append(to_string_array([" ".join(map(str, np.ravel(cell))) for cell in values]))
        file.write(format_csv_header(list(self.table)))
        file.write(format_csv_rows(columns))


def _format_cell(cell: object, digit_count: int) -> str:
    """Return a cell's text, with ``digit_count`` significant digits for floats."""
    if isinstance(cell, np.ndarray):
        text = " ".join(_format_cell(value, digit_count) for value in cell[:MAX_CELL_VALUES])
        return f"{text} ..." if len(cell) > MAX_CELL_VALUES else text
    return f"{cell:z.{digit_count}g}" if isinstance(cell, float) else escape_control_characters(cell)
