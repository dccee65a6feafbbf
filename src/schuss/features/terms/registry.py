"""The types of terms: which of them a column gets, and which a saved record names."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from schuss.features.column_schema import ColumnSchema
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.hashed import HashedTerm
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import PairTerm
from schuss.features.terms.sparse import SparseTerm
from schuss.features.terms.spline import SplineTerm
from schuss.schema import check_field, parse_record

_TERM_CLASSES: Sequence[type[AnyTerm]] = (NumericTerm, OneHotTerm, HashedTerm, SparseTerm, SplineTerm, PairTerm)
TERM_TYPES: Mapping[str, type[AnyTerm]] = {term_class.type_tag: term_class for term_class in _TERM_CLASSES}


def create_terms(column: ColumnSchema) -> list[AnyTerm]:
    """Return the terms of ``column``, which have no features yet."""
    match column.kind:
        case "number" | "boolean":
            return [NumericTerm(column)]
        case "date" | "datetime":
            fields = ["month"] if column.resolution == "period" else ["month", "weekday"]
            if column.kind == "datetime":
                fields.append("hour")
            return [NumericTerm(column), *(OneHotTerm(column, calendar_field=field) for field in fields)]
        case "time":
            hour_term = OneHotTerm(column, calendar_field="hour")
            return [NumericTerm(column), hour_term] if column.resolution == "minute" else [hour_term]
        case "category":
            return [OneHotTerm(column)]
        case "hashed" | "text":
            return [HashedTerm(column)]
        case "sparse":
            return [SparseTerm(column)]


class _TermTag(TypedDict):
    type: str


def term_from_dict(record: object, path: str) -> AnyTerm:
    """Return the term whose `Term.to_dict` wrote ``record``, or raise `ModelFileError`."""
    type_tag = parse_record(record, _TermTag, path)["type"]
    check_field(f"{path}.type", type_tag, type_tag in TERM_TYPES, f"one of {', '.join(TERM_TYPES)}")
    term = TERM_TYPES[type_tag].from_dict(record, path)
    for margin in (term.first, term.second) if isinstance(term, PairTerm) else (term,):
        (column,) = margin.input_columns
        signature = NumericTerm.type_tag if isinstance(margin, SplineTerm) else margin.type_tag, margin.label
        is_valid = any((expected.type_tag, expected.label) == signature for expected in create_terms(column))
        check_field(path, signature, is_valid, f"a term of a column of the kind {column.kind!r}")
    return term
