"""Selection of cases, and output of their results as Markdown tables."""

import fnmatch
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def select_cases(names: Iterable[str], patterns: Sequence[str] | None) -> list[str]:
    """Return the ``names`` that match any of the ``--only`` ``patterns``, or all of them if there are no patterns."""
    names = list(names)
    matches = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])]
    if not matches:
        sys.exit(f"--only matches none of: {', '.join(names)}")
    return matches


def print_table(rows: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Print ``rows`` as a Markdown table, each as soon as it is produced, and return them as a list."""
    printed_rows: list[Mapping[str, Any]] = []
    for row in rows:
        if not printed_rows:
            print("| " + " | ".join(row) + " |")
            print("|" + "---|" * len(row))
        print("| " + " | ".join(_format_cell(value) for value in row.values()) + " |", flush=True)
        printed_rows.append(row)
    print()
    return printed_rows


def _format_cell(value: Any) -> str:
    """Format a float with at least three significant digits, and None as an empty cell."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
