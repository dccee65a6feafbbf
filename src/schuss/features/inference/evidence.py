"""The input and the output of the rules that infer a column's type."""

from typing import Literal, NamedTuple

from schuss.features.column_schema import ColumnKind, ColumnSchema
from schuss.features.inference.profile import ColumnProfile

Decision = ColumnSchema | Literal["empty", "id"]
"""A column's schema, or the reason to drop the column."""


class ColumnEvidence(NamedTuple):
    """All that is known about a column before its type is inferred.

    Attributes
    ----------
    declared_kind
        The kind that an option or the table's own types state.
    is_required
        Whether the column must not be dropped as an id.
    is_unnamed_first
        Whether it is the first column and has no name, as a saved row index does.
    is_duration
        Whether the table gives it a duration type.
    """

    name: str
    profile: ColumnProfile
    declared_kind: ColumnKind | None = None
    is_required: bool = False
    is_target: bool = False
    is_unnamed_first: bool = False
    is_duration: bool = False

    @property
    def may_be_id(self) -> bool:
        return self.declared_kind is None and not self.is_required
