"""The saved form of encoders, its validation, and the migration of format 1."""

import copy
import itertools
import json
import pickle

import numpy as np
import pytest
from sklearn.utils import murmurhash3_32

from schuss.errors import DataError, ModelFileError
from schuss.features.column_schema import ColumnSchema
from schuss.features.datasets import encoder_from_dict, open_update_data
from schuss.features.terms.pair import PairTerm
from schuss.features.terms.registry import TERM_TYPES, create_terms, term_from_dict
from schuss.features.terms.sparse import IndexRange
from schuss.features.terms.spline import SplineTerm
from schuss.options import Settings

INVALID_VALUES = [None, -1, 10**30, "text", [], {}]


@pytest.fixture
def mixed(encode):
    rows = {
        "c": ["a", "b", "a"],
        "t": ["hi there", "hi", ""],
        "d": ["2024-01-01"] * 3,
        "x": [1, None, 3],
        "y": list("pqp"),
    }
    return rows, encode(rows, text=["t"])


def test_update_appends_features_and_leaves_the_original_encoder_unchanged(mixed):
    rows, original = mixed
    original_record = copy.deepcopy(original.encoder.to_dict())
    new_rows = {"c": ["z", "A"], "t": ["bye", "hi"], "d": ["2024-01-08"] * 2, "x": [1, 2], "y": ["q", "q"]}
    with open_update_data(original.encoder, new_rows, None, Settings(), extend_vocabulary=True) as (updated, source):
        assert source.feature_count == updated.feature_count == original.encoder.feature_count + 2
    assert updated.feature_names[:-1] == [*original.names, "c=z"]
    assert original.encoder.to_dict() == original_record
    np.testing.assert_array_equal(original._replace(encoder=updated).new_rows(rows)[:, :-2], original.X)
    with pytest.raises(DataError, match="'r' in row 1 of the data, which is not one of the model's classes"):
        open_update_data(
            original.encoder, new_rows | {"y": ["p", "r"]}, None, Settings(), extend_vocabulary=True
        ).__enter__()


def test_encoder_round_trips_through_json_and_pickle(mixed):
    rows, encoded = mixed
    for restored in (
        encoder_from_dict(json.loads(json.dumps(encoded.encoder.to_dict()))),
        pickle.loads(pickle.dumps(encoded.encoder)),
    ):
        np.testing.assert_array_equal(encoded._replace(encoder=restored).new_rows(rows), encoded.X)


def iter_fields(record):
    """Yield the container and the key of every value in a JSON record."""
    for key, value in record.items() if isinstance(record, dict) else enumerate(record):
        yield record, key
        if isinstance(value, dict | list):
            yield from iter_fields(value)


def test_corrupted_record_is_rejected_or_encodes_consistently(mixed):
    rows, encoded = mixed
    record = json.loads(json.dumps(encoded.encoder.to_dict()))
    # Only these change which feature or value a cell gets; any other accepted change must leave the rows as they were.
    value_keys = {"fill_value": "x", "value_range": "d:years", "levels": "", "buckets": "t#"}
    term_lists = {id(term[key]): key for term in record["terms"] for key in value_keys if key in term}
    accepted_count = rejected_count = 0
    for (container, key), invalid_value in itertools.product(list(iter_fields(record)), INVALID_VALUES):
        original = container[key]
        container[key] = invalid_value
        try:
            encoder = encoder_from_dict(record)
            X = encoded._replace(encoder=encoder).new_rows(rows, labeled=True)
        except (ModelFileError, DataError):
            rejected_count += 1
            continue
        finally:
            container[key] = original
        accepted_count += 1
        assert X.shape == encoded.X.shape == (3, len(encoder.feature_names))
        assert np.isfinite(X).all()
        changed_names = np.compress((X != encoded.X).any(axis=0), encoded.names)
        prefix = value_keys.get(term_lists.get(id(container), key))
        assert all(prefix is not None and name.startswith(prefix) for name in changed_names), (key, invalid_value)
        assert len(changed_names) <= 1
    assert rejected_count > 300
    assert accepted_count > 50


def test_each_saved_term_has_a_type_tag_and_its_input_columns(mixed):
    _, encoded = mixed
    terms = encoded.encoder.to_dict()["terms"]
    assert [(term["type"], [column["name"] for column in term["columns"]]) for term in terms] == [
        ("one_hot", ["c"]),
        ("hashed", ["t"]),
        ("numeric", ["d"]),
        ("one_hot", ["d"]),
        ("one_hot", ["d"]),
        ("numeric", ["x"]),
    ]


def test_every_term_type_round_trips(mixed):
    _, encoded = mixed
    (sparse_term,) = create_terms(ColumnSchema("features", "sparse"))
    terms = [*encoded.encoder.terms, sparse_term.extend_vocabulary(IndexRange(1, 4), 0)]
    spline = SplineTerm(ColumnSchema("x", "number"), range(3), knots=[0.0, 2.5])
    terms += [spline, PairTerm.from_margins(spline, terms[0], 3)]
    assert {term.type_tag for term in terms} == TERM_TYPES.keys()
    for term in terms:
        restored = term_from_dict(json.loads(json.dumps(term.to_dict())), "term")
        assert type(restored) is type(term)
        assert restored.to_dict() == term.to_dict()


@pytest.mark.parametrize(
    ("index", "key", "value", "message"),
    [
        (0, "type", "tree", r"terms\[0\].type` is 'tree', expected one of numeric, one_hot"),
        (0, "type", "numeric", r"terms\[0\].fill_value` is missing"),
        (0, "levels", ["a"], r"terms\[0\].levels` is \['a'\], expected 2 levels"),
        (0, "calendar_field", "month", r"terms\[0\]` .*expected a term of a column of the kind 'category'"),
        (1, "columns", [], r"terms\[1\].columns` is \[\], expected one column"),
        (2, "fill_value", float("nan"), r"terms\[2\].fill_value` is nan"),
        (2, "value_range", [2, 1], r"terms\[2\].value_range`"),
        (2, "feature_indices", [0], "expected consecutive indices from 0"),
    ],
)
def test_invalid_term_field_is_named(mixed, index, key, value, message):
    _, encoded = mixed
    record = encoded.encoder.to_dict()
    record["terms"][index][key] = value
    with pytest.raises(ModelFileError, match=message):
        encoder_from_dict(record)


FORMAT_1_OUTCOME = {"name": "y", "weight": None, "offset": None, "exposure": None}


def build_format_1_column(name, kind):
    return {"name": name, "kind": kind, "unit": "", "day_first": None}


def build_format_1_record(kind, **term):
    """Return the format 1 record of a table whose column ``x`` has one term."""
    return {
        "kind": "table",
        "outcome": FORMAT_1_OUTCOME,
        "target": build_format_1_column("y", "number"),
        "terms": [{"reading": build_format_1_column("x", kind), **term}],
        "habits": {
            "columns": ["x", "y"],
            "headed": True,
            "separator": ";",
            "style": {"decimal": ",", "missing": ["-200"], "date_format": None},
        },
        "notes": [],
    }


def test_format_1_table_is_migrated_to_the_current_record():
    encoder = encoder_from_dict(build_format_1_record("number", fill=2.5, positions=[0, 1]))
    record = encoder.to_dict()
    assert encoder.feature_names == ["x", "x=(missing)"]
    assert encoder.column_schemas == [ColumnSchema("x", "number")]
    assert (record["terms"][0]["type"], record["terms"][0]["fill_value"]) == ("numeric", 2.5)
    assert record["source_format"] == {
        "column_names": ["x", "y"],
        "has_header": True,
        "separator": ";",
        "decimal": ",",
        "missing": ["-200"],
        "date_format": None,
        "file_options": {},
        "defaults_version": 1,
    }
    assert encoder_from_dict(json.loads(json.dumps(record))).to_dict() == record


def test_format_1_array_is_migrated():
    record = {"kind": "array", "outcome": FORMAT_1_OUTCOME, "width": 3, "notes": [], "first_index": 1}
    assert encoder_from_dict(record).feature_names == ["1", "2", "3"]


def test_format_1_trend_extrapolates_without_limit(encode):
    encoded = encode({"x": [1.5, 2], "y": [1.5, 2]})
    encoder = encoder_from_dict(build_format_1_record("date", fill=50.0, positions=[0]))
    years = encoded._replace(encoder=encoder).new_rows({"x": ["1900-01-01", "2200-01-01"]})
    assert years.ravel() == pytest.approx([-70, 230], abs=0.01)


def test_format_1_level_in_float_notation_matches_integers(encode):
    levels = ["4.006381333931e+12", "1e+10"]
    record = build_format_1_record("category", facet="", levels=levels, weights=[1.0, 1.0], positions=[0, 1])
    restored = encode({"x": ["a", "b"], "y": [1.5, 2]})._replace(encoder=encoder_from_dict(record))
    for codes in ([4_006_381_333_931, 10**10], [4_006_381_333_931.0, 1e10]):
        np.testing.assert_array_equal(restored.new_rows({"x": codes}), np.eye(2))


def test_format_1_bucket_of_a_float_matches_integers(encode):
    buckets = [murmurhash3_32(text, positive=True) % 2**20 for text in ("4.006381333931e+12", "4006381333932")]
    record = build_format_1_record("hashed", buckets=buckets, positions=[0, 1], phrases=[])
    restored = encode({"x": ["a", "b"], "y": [1.5, 2]})._replace(encoder=encoder_from_dict(record))
    np.testing.assert_array_equal(restored.new_rows({"x": [4_006_381_333_931, 4_006_381_333_932]}), np.eye(2))


def test_corrupted_format_1_record_is_rejected_or_loads():
    record = build_format_1_record("number", fill=2.5, positions=[0])
    rejected_count = 0
    for (container, key), invalid_value in itertools.product(list(iter_fields(record)), INVALID_VALUES):
        original = container[key]
        container[key] = invalid_value
        try:
            assert encoder_from_dict(record).feature_count == 1
        except ModelFileError:
            rejected_count += 1
        container[key] = original
    assert rejected_count > 100
