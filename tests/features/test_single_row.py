"""One row given as a dict has the features, the warnings and the errors that the table reader gives it."""

import functools
import gc
import pickle
import types
import warnings
import weakref
from datetime import UTC, date, datetime, time, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import schuss
from schuss.features.single_row import encode_single_row
from schuss.io.parsing.levels import fold_case
from schuss.io.parsing.tokens import hash_word_sequence, split_words, tokenize_texts

ROW_COUNT = 400
TOKYO = timezone(timedelta(hours=9))
PAIRS = ["size:rate", "is_new:size"]

MISSING_CELLS = [None, np.nan, pd.NaT, "", "NA"]
NUMBER_CELLS = [0, 0.5, -0.0, 3, 7.25, -999, 1e9, -1e9, 2**53 + 1, 10**30, np.inf, np.float32(0.1), np.int8(4), True]
NUMBER_CELLS += ["2.5", "1,250", "12%", "many", date(2024, 1, 1)]
LEVEL_CELLS = ["red", "RED", " red. ", "mauve", "\ud800", 7, "7", "007", 7.0, np.int64(7), 0.0, -0.0, 10**30, False]
DATE_CELLS = ["2023-05-17", "2023-05-17 23:59:59.5", "2023-12-31T23:30+09:00", "2023-01-01T00:30Z", "2023-02-30"]
DATE_CELLS += ["2023-05-17T24:00", "17/05/2023", "03/05/2023", "0001-01-01T00:00+09:00", "2099-01-01", 45_000, "soon"]
DATE_CELLS += [date(2023, 8, 6), datetime(2023, 8, 6, 5), pd.Timestamp("2023-08-06 23:00", tz="Asia/Tokyo")]
DATE_CELLS += [datetime(2023, 8, 31, 20, tzinfo=UTC), datetime(2023, 9, 1, 5, tzinfo=TOKYO)]
DATE_CELLS += ["05/17/2023", "7/5/2023 9:05", "17/05/2023 23:59:60", "17/05/2023 24:00"]
CELLS_BY_COLUMN = {
    "size": NUMBER_CELLS,
    "rate": NUMBER_CELLS,
    "exposure": NUMBER_CELLS,
    "color": LEVEL_CELLS,
    "code": LEVEL_CELLS,
    "is_new": [True, False, np.True_, 1, 0.0, "yes", 2],
    "moment": DATE_CELLS,
    "local": DATE_CELLS,
    "slashed": DATE_CELLS,
    "zoned": DATE_CELLS,
    "opens": ["08:30", "9:15 pm", time(8, 30), "late"],
    "note": [
        "old roof",
        "Roof, old",
        12,
        "word " * 50,
        "N/A",
        "n-a",
        " ",
        "?!",
        "wall\x00old\tnew_roof",
        "rôof old",
        "OLD",
        "old \ud800",
        "old\u00a0roof£",
    ],
}


def generate_table():
    rng = np.random.default_rng(0)
    moments = pd.Timestamp("2022-06-01") + pd.to_timedelta(rng.integers(700 * 1440, size=ROW_COUNT), "min")
    size = rng.uniform(1, 10, ROW_COUNT)
    columns = {
        "size": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, size),
        "rate": [f"{value:.1f}%" for value in rng.uniform(0, 90, ROW_COUNT)],
        "exposure": rng.uniform(0.5, 1, ROW_COUNT),
        "color": rng.choice(["red", "green", "7", ""], ROW_COUNT),
        "code": rng.choice(["007", "012", "100"], ROW_COUNT),
        "is_new": rng.random(ROW_COUNT) < 0.5,
        "moment": moments.strftime("%Y-%m-%d %H:%M"),
        "local": rng.permutation(moments.strftime("%Y-%m-%dT%H:%M+09:00")),
        "slashed": rng.permutation(moments.strftime("%d/%m/%Y %H:%M")),
        "zoned": moments[::-1].tz_localize("Asia/Tokyo"),
        "opens": rng.permutation(moments.strftime("%H:%M")),
        "note": [" ".join(rng.choice(["old", "new", "roof", "wall"], 3)) for _ in range(ROW_COUNT)],
        "count": rng.poisson(size),
    }
    return pd.DataFrame(columns)


TABLE = generate_table()
ROW = TABLE.iloc[1].to_dict() | {"rate": 0.2, "zoned": "2023-05-17 08:00"}
OPTIONS_BY_NAME = {
    "dense": {"features": ["size", "rate", "is_new"], "missing": [-999]},
    "levels": {"features": ["size", "color", "code"], "interactions": ["size:color"]},
    "text": {"features": ["note", "opens"], "text": ["note"]},
    **{name: {"features": [name]} for name in ("moment", "local", "slashed", "zoned")},
    "additive": {"features": ["size", "rate", "is_new"], "model": "additive", "interactions": PAIRS},
    "additive_linear": {"features": ["size"], "model": "additive", "linear_features": ["size"]},
    "additive_date": {"features": ["moment"], "model": "additive", "interactions": ["moment:moment:month"]},
    "mlp": {"features": ["size", "color"], "model": "mlp", "epochs": 1, "hidden_sizes": [4]},
}


@functools.cache
def train_model(name):
    with warnings.catch_warnings(action="ignore"):
        return schuss.train(TABLE, "count", exposure="exposure", **OPTIONS_BY_NAME[name])


def record_prediction(model, data, **options):
    """Return the score or the error, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = model.decision_function(data, **options).item()
        except Exception as error:
            result = repr(error)
    return result, [str(warning.message) for warning in caught]


def assert_matches_reader(model, row, **options):
    expected, expected_warnings = record_prediction(model, types.MappingProxyType(row), **options)
    result, result_warnings = record_prediction(model, row, **options)
    assert result == (expected if isinstance(expected, str) else pytest.approx(expected, rel=1e-11, abs=1e-11)), row
    assert result_warnings == expected_warnings, row


@pytest.mark.parametrize("name", OPTIONS_BY_NAME)
def test_each_cell_matches_table_reader(name):
    model = train_model(name)
    assert encode_single_row(model.encoder, ROW, {}) is not None
    for column in OPTIONS_BY_NAME[name]["features"] + ["exposure"] * (name == "dense"):
        for cell in CELLS_BY_COLUMN[column] + MISSING_CELLS:
            assert_matches_reader(model, ROW | {column: cell})


@pytest.mark.parametrize("options", [{"exposure": 2}, {"exposure": "size"}, {"offset": -1.5}, {"exposure": 0}])
def test_row_options_match_table_reader(options):
    assert_matches_reader(train_model("dense"), ROW, **options)


def test_every_form_of_one_row_is_encoded_directly():
    model = train_model("dense")
    expected = model.predict(TABLE[1:2].assign(rate=0.2))
    for data in (ROW, [ROW], {name: [cell] for name, cell in ROW.items()}):
        assert encode_single_row(model.encoder, data, {}) is not None
        np.testing.assert_allclose(model.predict(data), expected, rtol=1e-12)


def test_other_layouts_match_table_reader():
    model = train_model("dense")
    assert_matches_reader(model, {name.upper(): cell for name, cell in ROW.items()})
    assert_matches_reader(model, {name: cell for name, cell in ROW.items() if name != "size"})
    assert_matches_reader(model, ROW | {"unused": [1, 2]})


def test_used_model_is_picklable_and_collectable():
    model = pickle.loads(pickle.dumps(train_model("levels")))
    expected = model.predict(ROW)
    assert pickle.loads(pickle.dumps(model)).predict(ROW) == expected
    reference = weakref.ref(model.encoder)
    del model
    gc.collect()
    assert reference() is None


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from(" aB1.é\u00a0中ア😀İ£"), max_size=30))
def test_one_text_has_the_buckets_of_a_batch(text):
    expected = tokenize_texts(fold_case(pa.array([text]))).hash_ngrams().indices
    assert hash_word_sequence(split_words(text)).tolist() == expected.tolist()
