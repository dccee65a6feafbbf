"""What every figure shares: panels, line styles, labels, the legend and rendering."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from schuss.data.blocks import Array
from schuss.errors import OptionError, escape_control_characters

type AxesLike = Axes | Sequence[Axes] | Array | None
"""The ``ax`` argument of a plot: one axes for each panel, or None for a new figure."""

# In inches. One panel of this size is legible on a phone.
PANEL_WIDTH = 4.6
PANEL_HEIGHT = 3.2
TALL_PANEL_FACTOR = 1.4

# The space that a legend below the panels needs, in inches.
LEGEND_HANDLE_WIDTH = 0.7
LEGEND_CHARACTER_WIDTH = 0.068
LEGEND_ROW_HEIGHT = 0.2
LEGEND_PADDING = 0.15

COLORS = "#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9"
"""Okabe and Ito's colorblind-safe palette, without its yellow, which is too pale for a line."""

MARKERS = "osD^vP*X<>hp"
LINE_STYLES = "-", "--", "-.", ":"
GRAY = "#666666"

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties for any of the user's text, so that a dollar sign does not start a formula."""


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return render_figure(self, "png")


def create_panels(
    panel_count: int, ax: AxesLike, column_count: int, *, is_tall: bool = False
) -> tuple[Figure, list[Axes]]:
    """Return a figure and ``panel_count`` axes: those of ``ax``, or a new grid with ``column_count`` columns."""
    if ax is None:
        row_count = math.ceil(panel_count / column_count)
        height = PANEL_HEIGHT * row_count * (TALL_PANEL_FACTOR if is_tall else 1)
        figure = NotebookFigure((PANEL_WIDTH * column_count, height), layout="constrained")
        return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    axes = list(np.asarray(ax, dtype=object).ravel())
    if len(axes) != panel_count or not all(isinstance(panel, Axes) for panel in axes):
        raise OptionError(f"ax must hold {panel_count} Matplotlib axes for this plot, one for each panel, not {ax!r}.")
    return axes[0].figure.figure, axes


def get_line_style(index: int, linewidth: float = 1.2) -> dict[str, Any]:
    """Return the properties of line number ``index``. The first twelve differ in marker, and not only in color."""
    color_cycle, color_index = divmod(index, len(COLORS))
    marker = MARKERS[index % len(MARKERS)]
    return {
        "color": COLORS[color_index],
        "marker": marker,
        "linestyle": LINE_STYLES[color_cycle % len(LINE_STYLES)],
        "linewidth": linewidth,
        "markersize": 8.5 if marker == "*" else 5.5,
        "markerfacecolor": "white" if color_cycle % 2 else None,
    }


def select_colors(count: int, is_ordered: bool) -> list[Any]:
    """Return ``count`` colors: from dark to light for the levels of a number, and otherwise the palette's if it can."""
    if count <= (2 if is_ordered else len(COLORS)):
        return list(COLORS[:count])
    return list(map(tuple, matplotlib.colormaps["viridis"](np.linspace(0, 0.82, count))))  # the rest is too pale


def shorten_text(text: object, max_length: int = 32) -> str:
    """Return the user's text as one printable line, with its middle elided if it exceeds ``max_length``."""
    line = escape_control_characters(text)
    return line if len(line) <= max_length else f"{line[: max_length // 2]}…{line[1 - max_length // 2 :]}"


def label_axes(ax: Axes, x_label: str, y_label: str, title: str = "", *, grid: bool = True) -> None:
    """Set the labels, title, grid and spines of a panel."""
    ax.set_xlabel(x_label, **LITERAL_TEXT)
    ax.set_ylabel(y_label, **LITERAL_TEXT)
    if title:
        ax.set_title(title, fontsize="medium", **LITERAL_TEXT)
    if grid:
        ax.grid(color="#e6e6e6", linewidth=0.6)
        ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)


def add_legend(figure: Figure, ax: Axes | None, handles: Sequence[Artist], title: str = "") -> None:
    """Add a legend that covers no data: beside the user's ``ax``, or else below the panels of an enlarged figure."""
    labels = [str(handle.get_label()) for handle in handles]
    style: dict[str, Any] = {"title": title, "frameon": False, "fontsize": 9, "title_fontsize": 9, "handlelength": 2.8}
    if ax is not None:
        legend = ax.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.02, 1), **style)
    else:
        width, height = figure.get_size_inches()
        entry_width = LEGEND_HANDLE_WIDTH + LEGEND_CHARACTER_WIDTH * max(map(len, labels))
        row_count = math.ceil(len(labels) / max(1, int(width / entry_width)))
        legend_height = LEGEND_ROW_HEIGHT * (row_count + bool(title)) + LEGEND_PADDING
        figure.set_size_inches(max(width, entry_width), height + legend_height)
        column_count = math.ceil(len(labels) / row_count)
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=column_count, **style)
    for text in (*legend.get_texts(), legend.get_title()):
        text.set(**LITERAL_TEXT)


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return ``figure`` as ``"png"`` or ``"svg"``. SVG output is reproducible, and keeps text as text."""
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "schuss"}):
        figure.savefig(image, format=file_format, dpi=120, metadata={"Date": None} if file_format == "svg" else None)
    return image.getvalue()
