"""The features that each kind of column is encoded as."""

import itertools
import pickle
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import CountVectorizer

from schuss.errors import DataError, OptionError
from schuss.features.datasets import encode_rows, open_training_data
from schuss.features.inference.profile import MAX_LEVELS
from schuss.features.inference.profiling import compute_profile
from schuss.io.arrow import to_string_array
from schuss.io.parsing.cells import ParseOptions, parse_column
from schuss.io.parsing.tokens import hash_strings_32
from schuss.options import Settings


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["15%", "2.5 %", "0", "-100%"], [0.15, 0.025, 0, -1]),
        (["$1,200", "-$3", "$-4.50", "(1,000.25)", "7-"], [1200, -3, -4.5, -1000.25, -7]),
        (["12 kg", "3.5 KG", "4"], [12, 3.5, 4]),
        (["1e3", "+.5", "1'000", "\uff11\uff12", "1,23,456"], [1000, 0.5, 1000, 12, 123456]),
        (["TRUE", "false", "True"], [1, 0, 1]),
    ],
)
def test_number_formats_are_parsed(encode, column_file, cells, values):
    assert encode(column_file(cells)).column("x") == values


@pytest.mark.parametrize(
    ("valid_cell", "invalid_cell"),
    [("7", "1,5"), ("7", "inf"), ("7.5", "seven"), ("$7", "€7"), ("7%", "7"), ("7", "\x117")],
)
@pytest.mark.parametrize("row_count", [3, 200])
def test_invalid_cell_in_numeric_column_raises(encode, column_file, valid_cell, invalid_cell, row_count):
    with pytest.raises(DataError, match=rf"column 'x'.*line {row_count + 2} of .*table.csv.*`missing`.*`categorical`"):
        encode(column_file([valid_cell] * row_count + [invalid_cell, valid_cell]))


def test_numeric_threshold_is_95_percent(encode, column_file):
    with pytest.raises(DataError, match="holds numbers"):
        encode(column_file(["1"] * 95 + ["a"] * 5))
    assert encode(column_file(["1"] * 94 + ["a"] * 6)).names == ["x=1", "x=a"]


def test_codes_keep_their_strings_when_early_batches_look_numeric(encode, column_file):
    encoded = encode(column_file(["007", "7"] * 9000 + ["A7"] * 2000), memory="1MB")
    assert dict(zip(encoded.names, encoded.X.sum(axis=0), strict=True)) == {"x=007": 9000, "x=7": 9000, "x=A7": 2000}


def test_numeric_na_values_match_by_value(encode, write):
    encoded = encode(write("x;y\n1,5;1\n-200,0;2\n2,5;4\n9;-200\n"), missing=[-200])
    assert (encoded.column("x"), encoded.column("x=(missing)")) == ([1.5, 2, 2.5], [0, 1, 0])
    assert "x (1)" in encoded.notes
    assert "Rows left out for no target: 1" in encoded.notes


def test_weights_count_as_repeated_rows(encode):
    frame = pd.DataFrame({"x": [1, 4, None, 99], "c": list("abaz"), "y": [1, 2, 4, "junk"], "w": [2, 1, 1, 0]})
    encoded = encode(frame, weight="w")
    assert (encoded.names, encoded.column("x")) == (["x", "x=(missing)", "c=a", "c=b"], [1, 4, 2])
    assert encoded.encoder.get_scoring_coef(np.array([[0, 0, 4.0, 8.0]]))[0, -1] == 5


@pytest.mark.parametrize(
    ("text", "options", "local_hour"),
    [
        ("2024-03-10T15:04:05Z", {}, 15),
        ("2024-03-10 20:34:05+0530", {}, 20),
        ("10 March 2024 10:04:05 -05:00", {}, 10),
        ("Mar 10, 2024, 3:04:05 PM", {}, 15),
        ("3/10/2024 15:04:05.000", {"date_format": "%m/%d/%Y"}, 15),
        ("20240310150405", {"date_format": "%Y%m%d%H%M%S", "dates": ["x"]}, 15),
    ],
)
def test_datetime_formats_are_parsed(encode, column_file, text, options, local_hour):
    encoded = encode(column_file([text] * 3), **options)
    assert encoded.names == ["x:years", "x:month=Mar", "x:weekday=Sun", f"x:hour={local_hour}"]
    seconds = datetime(2024, 3, 10, 15, 4, 5, tzinfo=UTC).timestamp()
    assert encoded.X[0, 0] * 365.2425 * 86400 == pytest.approx(seconds, abs=1e-3)


def test_serial_numbers_are_dates_only_under_a_date_name(encode, column_file):
    dates = encode(column_file(["2024-01-31", "2023-06-01"], "sale_date"))
    encode(column_file([45322, 45078], "sale_date")).assert_same(dates)
    assert encode(column_file([45322, 45078], "salary")).names == ["salary"]


def test_new_percentages_are_rejected_if_training_had_bare_numbers(encode, column_file):
    with pytest.raises(DataError, match="'15%'"):
        encode(column_file([15, 20])).new_rows(column_file(["15%"]))


def test_pandas_bins_and_durations(encode):
    frame = pd.DataFrame({"bin": pd.cut([1, 5, 1], [0, 2, 9]), "wait": pd.to_timedelta([1.5, 60, 2], "s")})
    encoded = encode(frame, [1, 2, 4])
    assert (encoded.names, encoded.column("wait")) == (["bin=(0, 2]", "bin=(2, 9]", "wait"], [1.5, 60, 2])


def test_new_dates_use_the_field_order_of_training(encode, column_file):
    day_first = encode(column_file(["13/01/2024", "01/02/2024"]))
    iso = encode(column_file(["2024-01-13"] * 2))
    np.testing.assert_array_equal(day_first.new_rows(column_file(["01/02/2024"])), day_first.X[1:])
    with pytest.raises(DataError, match=r"line 2 of.*`date_format`"):
        iso.new_rows(column_file(["01/02/2024"]))


@pytest.mark.parametrize(
    ("name", "cells", "is_id"),
    [
        *((name, range(30), True) for name in ("Id", "IDpol", "customer_id", "userId", "Unnamed: 0", "")),
        *((name, range(30), False) for name in ("x", "width", "paid", "Humid")),
        ("id", range(10**18, 10**18 + 30), True),
        ("store_id", [1, 2, 3] * 10, False),
        ("code", [f"K{n}" for n in range(30)], True),
        ("code", ["a", "b", "c"], False),
    ],
)
def test_ids_are_dropped_unless_listed_as_features(encode, write, name, cells, is_id):
    path = write(f"{name},z,y\n" + "".join(f"{cell},{n % 2},{n}.5\n" for n, cell in enumerate(cells)))
    encoded = encode(path)
    assert (encoded.names == ["z"]) == ("Left out as ids" in encoded.notes) == is_id
    assert encode(path, features=[name or "unnamed 1", "z"]).names != ["z"]


def test_options_override_types(encode):
    frame = pd.DataFrame({"zip": [10.0, 20.0, 10.0], "id": [1, 2, 3], "tag": ["a b", "b", "b"], "y": [1, 2, 3]})
    encoded = encode(frame, categorical=["ZIP", "y"], numeric=["id"], text="tag")
    assert (encoded.names[:3], len(encoded.names)) == (["zip=10", "zip=20", "id"], 6)
    assert encoded.encoder.classes.tolist() == [1, 2, 3]
    with pytest.raises(OptionError, match="both `categorical` and `text`"):
        encode(frame, categorical=["tag"], text=["tag"])
    with pytest.raises(OptionError, match="cannot also be"):
        encode(frame, features=["y"])


def test_text_features_match_count_vectorizer(encode):
    rng = np.random.default_rng(0)
    texts = [", ".join(rng.choice(["Red", "red", "fox", "été", "ran", "far", "42"], 5)) + "!" for _ in range(40)]
    expected = CountVectorizer(ngram_range=(1, 2), binary=True).fit_transform(texts).toarray()
    encoded = encode({"x": texts, "y": rng.normal(size=40)})
    assert sorted(encoded.X.T.tolist()) == sorted(expected.T.tolist())
    assert hash_strings_32(to_string_array(["foo"])).tolist() == [4138058784]


def test_very_many_levels_are_hashed():
    codes = [f"u{n}" for n in range(MAX_LEVELS + 500)] * 2
    with open_training_data({"x": codes, "y": np.arange(len(codes))}, "y", Settings(), "auto") as (encoder, source):
        first, second = source.load_block(0).X.indices.reshape(2, -1)
    np.testing.assert_array_equal(first, second)
    assert 0.98 * len(first) < len(set(first)) == encoder.feature_count
    assert "hashed" in encoder.notes[0]
    assert next(encode_rows(encoder, {"x": ["u1", "new"]})).unseen_counts == {"x": 1}


def test_profiles_do_not_depend_on_how_rows_are_split():
    cells = to_string_array(f"k{n}" if n % 7 else "3.5" for n in np.random.default_rng(0).integers(10**5, size=40_000))
    expected = compute_profile("x", parse_column(cells, ParseOptions(), False))
    first, second = (
        compute_profile("x", parse_column(half, ParseOptions(), False)) for half in (cells[:999], cells[999:])
    )
    for merged in (first + second, pickle.loads(pickle.dumps(second)) + first):
        assert (merged.counts, merged.unit_counts) == (expected.counts, expected.unit_counts)
        np.testing.assert_array_equal(merged.value_sample, expected.value_sample)


def test_text_encoding_does_not_depend_on_row_position(encode):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdefgh"), length)) for length in rng.integers(0, 9, 2_500)]
    encoded = encode({"note": texts, "y": rng.normal(size=2_500)}, text=["note"])
    for index in (0, 1_023, 1_024, 2_499):
        np.testing.assert_array_equal(encoded.X[index], encoded.new_rows({"note": [texts[index]]})[0])
    phrases = [{*words, *itertools.pairwise(words)} for words in map(str.split, texts)]
    assert encoded.X.sum(axis=1).tolist() == list(map(len, phrases))
