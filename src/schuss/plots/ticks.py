"""Tick labels that stay short and do not overlap in a panel of the standard size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import Formatter

from schuss.data.blocks import Array
from schuss.plots.figures import LITERAL_TEXT, shorten_text

MAX_HORIZONTAL_CHARACTERS = 44
"""The labels of an x axis are rotated if they are longer than this in total."""

MAX_NUMERIC_TICKS = 8
MAX_SIGNIFICANT_DIGITS = 10


def format_tick(value: float, magnitude: float = 0.0) -> str:
    """Return a number without a long run of zeros, on an axis whose largest absolute value is ``magnitude``.

    >>> format_tick(250_000), format_tick(1990), format_tick(5000, 20_000), format_tick(-0.25)
    ('250k', '1990', '5k', '-0.25')
    """
    if max(abs(value), magnitude) >= 1e4:
        for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if unit <= abs(value) < 1e12:
                return f"{value / unit:.9g}{suffix}"
    return f"{value:z.9g}" if abs(value) > 1e-12 * magnitude else "0"


class CompactFormatter(Formatter):
    """Labels ticks with `format_tick`, which needs no offset or factor at the end of the axis."""

    def format_ticks(self, values: Sequence[float]) -> list[str]:
        magnitude = max(map(abs, values), default=0.0)
        return [format_tick(value, magnitude) for value in values]

    def __call__(self, value: float, position: int | None = None) -> str:
        return format_tick(value)


def format_distinct_values(values: Array) -> list[str]:
    """Return dates, or numbers with the fewest significant digits from three on that tell them apart."""
    if values.dtype.kind == "M":
        days = np.datetime_as_string(values, "D").tolist()
        return days if len(set(days)) == len(days) else [str(value) for value in values.astype("datetime64[m]")]
    for digit_count in range(3, MAX_SIGNIFICANT_DIGITS):
        # Rounding a year to three digits would change it.
        rounded = [round(value) if 1000 <= abs(value) < 10_000 else value for value in values.tolist()]
        labels = [format_tick(v if isinstance(v, int) else float(f"{v:.{digit_count}g}")) for v in rounded]
        if len(set(labels)) == len(labels):
            break
    return labels


def set_category_ticks(axis: Axis, labels: Sequence[str], *, may_skip: bool = False) -> None:
    """Label the positions 0, 1 and so on. With ``may_skip``, only a few if they are long, but always both ends."""
    tick_count = len(labels)
    do_labels_fit = tick_count * (max(map(len, labels)) + 1) <= MAX_HORIZONTAL_CHARACTERS
    if may_skip and tick_count > MAX_NUMERIC_TICKS and not do_labels_fit:
        even_counts = (count for count in range(MAX_NUMERIC_TICKS, 4, -1) if (len(labels) - 1) % (count - 1) == 0)
        tick_count = next(even_counts, MAX_NUMERIC_TICKS - 1)
    positions = np.linspace(0, len(labels) - 1, tick_count).round().astype(int).tolist()
    is_horizontal_axis = axis.axis_name == "x"  # type: ignore[attr-defined]
    texts = [shorten_text(labels[position], 16) for position in positions]
    if len(set(texts)) < len(texts):
        texts = [shorten_text(labels[position], 26) for position in positions]
    style: dict[str, Any] = {"fontsize": 8.5 if len(texts) <= 12 else 7}
    if is_horizontal_axis and len(texts) * (max(map(len, texts)) + 1) > MAX_HORIZONTAL_CHARACTERS:
        style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(positions, texts, **style, **LITERAL_TEXT)
