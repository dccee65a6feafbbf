"""The ranking of whole columns in a model's summary."""

import math
from collections.abc import Iterator

from schuss.errors import escape_control_characters
from schuss.features.encoder import Encoder
from schuss.model.explanation.groups import has_one_feature_per_column
from schuss.model.explanation.importance import rank_groups
from schuss.training.result import FitResult

MAX_NAME_WIDTH = 48
CELL_WIDTH = 12


def format_term_table(encoder: Encoder, fit: FitResult, top: int) -> Iterator[str]:
    """Yield the lines for the ``top`` most important terms, or none if the coefficients are the same ranking."""
    if has_one_feature_per_column(encoder):
        return
    ranked = rank_groups(encoder, fit)
    rows = [("term", "importance", "edf")]
    for group, importance, edf in ranked[:top]:
        importance_text = "" if math.isnan(importance) else f"{float(f'{importance:.3g}'):.6g}"
        rows.append((escape_control_characters(group.name), importance_text, "" if math.isnan(edf) else f"{edf:.1f}"))
    name_width = min(max(len(name) for name, _, _ in rows), MAX_NAME_WIDTH)
    for name, *cells in rows:
        yield f"  {name:{name_width}}" + "".join(f"  {cell:>{CELL_WIDTH}}" for cell in cells)
    if len(ranked) > top:
        yield f"  The {top:,} most important of {len(ranked):,} terms."
