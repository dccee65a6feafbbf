"""Migration of the encoder records of file format 1. The result is validated like any current record."""

from typing import Any, TypeGuard

Record = dict[str, Any]

COLUMN_DEFAULTS: Record = {
    "case_sensitive": False,
    "na_levels": "none",
    "code_width": 0,
    "time_zone": "UTC",
    "first_year": 1969,
    "resolution": "default",
}
"""The parsing rules that format 1 applied to every column, and did not save."""


def is_format_1(record: object) -> TypeGuard[Record]:
    """Return whether ``record`` is tagged as in format 1, with ``kind`` in place of ``type``."""
    return isinstance(record, dict) and "kind" in record


def migrate_encoder_record(record: Record) -> Record:
    """Return a format 1 encoder record in the current format."""
    common = {"type": record["kind"], "outcome": record["outcome"], "notes": record["notes"]}
    if record["kind"] == "array":
        return common | {"feature_count": record["width"], "first_index": record["first_index"]}
    return common | {
        "target": COLUMN_DEFAULTS | record["target"],
        "terms": [_migrate_term(term) for term in record["terms"]],
        "source_format": _migrate_source_format(record["habits"]),
    }


def _migrate_source_format(record: Record) -> Record:
    """Return the `SourceFormatRecord` of format 1's ``habits``."""
    return {
        "column_names": record["columns"],
        "has_header": record["headed"],
        "separator": record["separator"],
        "decimal": record["style"]["decimal"],
        "missing": record["style"]["missing"],
        "date_format": record["style"]["date_format"],
        "file_options": {},
        "defaults_version": 1,
    }


def _migrate_term(record: Record) -> Record:
    """Return a tagged term record. Format 1 has no tags, but each of its three types has a key of its own."""
    common = {
        "columns": [COLUMN_DEFAULTS | record["reading"]],
        "feature_indices": record["positions"],
    }
    if "fill" in record:
        return common | {"type": "numeric", "fill_value": record["fill"], "value_range": None}
    if "levels" in record:
        return common | {
            "type": "one_hot",
            "calendar_field": record["facet"],
            "levels": record["levels"],
            "level_weights": record["weights"],
        }
    from schuss.features.terms.hashed import encode_buckets, find_ranges  # imports Arrow

    return {
        "type": "hashed",
        "columns": common["columns"],
        "feature_ranges": find_ranges(record["positions"]),
        "buckets": encode_buckets(record["buckets"]),
        "phrases": record["phrases"],
        "has_float_notation": True,
    }
