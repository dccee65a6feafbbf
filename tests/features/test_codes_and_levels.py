"""Which cells are quantities, which are codes, and which strings are one level."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import schuss
from schuss.errors import DataError
from schuss.features.datasets import encode_rows, encoder_from_dict, open_training_data, open_update_data
from schuss.features.inference.profile import MAX_LEVELS
from schuss.options import Settings

WEIGHTS = np.random.default_rng(0).uniform(1, 3, 50).round(2).tolist()


def get_level_counts(encoded):
    return dict(zip(encoded.names, encoded.X.sum(axis=0).tolist(), strict=True))


@pytest.mark.parametrize(
    ("cells", "expected", "unit"),
    [
        ([f"{weight}kg" for weight in WEIGHTS], WEIGHTS, "kg"),
        (["64GB", "128 GB", "256gb", "32"], [64, 128, 256, 32], "gb"),
        (["1 year", "2 years", "10 years"], [1, 2, 10], "years"),
        (["1.5dB", "-2.25dB", "1,200.5dB"], [1.5, -2.25, 1200.5], "db"),
    ],
)
def test_numbers_with_one_unit_are_numbers(encode, column_file, cells, expected, unit):
    encoded = encode(column_file(cells))
    assert encoded.column("x") == expected
    assert f"x (in {unit})" in encoded.notes
    with pytest.raises(DataError, match=f"numbers in {unit}.*'3lb'"):
        encoded.new_rows(column_file(["3lb"]))


def test_measurements_follow_the_decimal_mark_of_their_file(encode, write):
    text = "x;y\n" + "".join(f"{weight}kg;{index},5\n" for index, weight in enumerate(WEIGHTS))
    assert encode(write(text.replace(".", ","))).column("x") == WEIGHTS
    with pytest.raises(DataError, match=r"holds numbers.*`decimal`"):
        encode(write(text.replace("kg;", "kg;1,5;").replace("x;y", "x;z;y")))


@pytest.mark.parametrize("units", [(" kmpl", " km/kg"), ("kg", "lb")])
def test_measurements_in_two_units_are_rejected(encode, column_file, units):
    path = column_file([f"{weight}{units[index % 12 == 3]}" for index, weight in enumerate(WEIGHTS)])
    with pytest.raises(DataError, match=f"different units: 46 in '{units[0].strip()}', 4 in .*`categorical`"):
        encode(path)
    assert len(encode(path, categorical=["x"]).names) > 30


@pytest.mark.parametrize("levels", [["1st", "2nd", "3rd"], ["4th", "5th"], ["12a", "12b", "14c"], ["330ml", "1.5l"]])
def test_digits_with_a_suffix_may_be_levels(encode, column_file, levels):
    assert encode(column_file(levels * 10)).names == sorted(f"x={level}" for level in levels)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("sales_to_date", range(44_001, 45_000, 7)),
        ("paidToDate", range(44_001, 45_000, 7)),
        ("closing_date", range(26_001, 50_000, 97)),
        ("sold_date", range(40_000, 45_000, 100)),
        ("settled_at", [44_000.99, 45_123.45, 44_567.89]),
    ],
)
def test_amounts_under_a_name_that_mentions_a_date_are_numbers(encode, column_file, name, cells):
    assert encode(column_file(cells, name)).names == [name]
    assert encode(pd.DataFrame({name: cells, "y": np.arange(len(cells)) / 2})).names == [name]


@pytest.mark.parametrize("name", ["sale_date", "valid_to_date", "to_date", "birth_date"])
def test_serial_numbers_under_a_date_name_are_dates(encode, column_file, name):
    assert encode(column_file(range(20_001, 45_000, 97), name)).names[0] == f"{name}:years"


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("x", ["00501", "02116", "10001", "94110"]),
        ("x", ["007", "0123", "45"]),
        ("x", [2**60, 2**60 + 1, 2**60 + 2]),
        *((name, [17, 4, 90]) for name in ("ZoneID", "userId", "store_no", "zipcode", "postal_code", "movieid")),
    ],
)
def test_codes_are_categories_in_files_and_frames(encode, column_file, name, codes):
    encoded = encode(column_file(codes * 10, name))
    assert get_level_counts(encoded) == {f"{name}={code}": 10 for code in codes}
    assert "read as codes" in encoded.notes
    encode(pd.DataFrame({name: codes * 10, "y": encoded.y})).assert_same(encoded)
    assert encode(column_file(codes * 10, name), numeric=[name]).names == [name]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *((name, [17, 4, 90] * 10) for name in ("paid", "valid", "id_count", "obs", "lines_of_code")),
        ("smoker_no", [0, 1] * 10),
        ("x", ["0", "0.5", "10", "007.25"] * 5),
        ("x", ["05", *range(1, 120)]),
        ("x", [1.5e20, 2e20, 3e20] * 5),
    ],
)
def test_quantities_that_resemble_codes_are_numbers(encode, column_file, name, cells):
    assert encode(column_file(cells, name)).column(name) == list(map(float, cells))


def test_leading_zeros_are_found_late_in_a_streamed_file(encode, write):
    codes = ["94110", "10001"] * 10_000 + ["02116"] * 10
    path = write("x,y\n" + "".join(f"{code},{index % 7}.5\n" for index, code in enumerate(codes)))
    assert get_level_counts(encode(path, memory="1MB")) == {"x=02116": 10, "x=10001": 10_000, "x=94110": 10_000}


def test_fixed_width_codes_match_without_their_zeros(encode, column_file):
    encoded = encode(column_file(["00501", "02116", "10001"] * 5))
    np.testing.assert_array_equal(encoded.new_rows({"x": [501, 2116.0, 10001]}), np.eye(3))


def test_class_labels_keep_leading_zeros(write):
    path = write("x,y\n" + "".join(f"{index % 3}.5,0{index % 3}\n" for index in range(30)))
    model = schuss.train(path, "y")
    assert model.predict({"x": [0.5, 2.5]}).tolist() == ["00", "02"]
    assert model.evaluate(pd.read_csv(path))["accuracy"] == 1
    assert schuss.train(path, "y", loss="mse").classes is None
    assert schuss.train(path, "y", numeric=["y"]).classes is None


def test_a_declared_category_is_a_category(encode, tmp_path):
    digits = ["1", "2", "3"] * 5
    y = np.arange(15) / 2
    pd.DataFrame({"x": pd.Categorical([1, 2, 3] * 5), "y": y}).to_parquet(path := tmp_path / "stores.parquet")
    frames = [
        pd.DataFrame({"x": pd.Categorical(digits), "y": y}),
        pl.DataFrame({"x": pl.Series(digits, dtype=pl.Categorical), "y": y}),
    ]
    for data in (path, *frames):
        assert encode(data).names == ["x=1", "x=2", "x=3"]
        assert encode(data, numeric=["x"]).names == ["x"]
    assert encode(pd.DataFrame({"x": digits, "y": y})).names == ["x"]


@pytest.mark.parametrize("code", [4_006_381_333_931, 10**10])
def test_a_long_level_is_the_same_as_a_float(encode, code):
    integers = pd.DataFrame({"x": [code, code + 1, code], "y": [1.5, 2, 3]})
    floats = integers.assign(x=[code, code + 1, None])
    assert encode(floats, categorical=["x"]).names == ["x=(missing)", f"x={code}", f"x={code + 1}"]
    (batch,) = encode_rows(encode(integers, categorical=["x"]).encoder, floats[:2], keep=["x"])
    assert batch.unseen_counts == {}
    assert batch.passthrough_columns["x"].to_pylist() == [str(code), str(code + 1)]


@pytest.mark.parametrize("dtypes", [("f4", "f8"), ("f8", "f4")])
def test_float32_labels_match_their_decimal_values(dtypes):
    frame = pd.DataFrame({"x": np.arange(20.0), "y": np.repeat([0.1, 0.7], 10)})
    train, test = (frame.astype({"y": dtype}) for dtype in dtypes)
    model = schuss.train(train, "y")
    assert list(map(str, model.classes)) == ["0.1", "0.7"]
    assert model.evaluate(test)["accuracy"] == 1
    assert model.update(test).evaluate(train)["accuracy"] == 1
    with pytest.raises(DataError, match="not one of the model's classes"):
        model.evaluate(test.assign(y=0.100001))


@pytest.mark.parametrize("levels", [["AA", "Aa", "aa"], ["Ab3X", "aB3x", "q7Zk"]])
def test_levels_are_distinct_where_case_is_significant(encode, column_file, levels):
    path = column_file(levels * 10)
    encoded = encode(path)
    assert get_level_counts(encoded) == {f"x={level}": 10 for level in levels}
    assert (
        f"kept apart by letter case (`case_sensitive=False` merges them): x ({levels[0]}/{levels[1]}" in encoded.notes
    )
    assert len(encode(path, case_sensitive=False).names) == len(set(map(str.lower, levels)))
    assert encode({"z": np.arange(30.0), "y": levels * 10}).encoder.classes.tolist() == levels


@pytest.mark.parametrize(
    "levels",
    [
        ["Oslo", "oslo", "Bergen"],
        ["M", "m", "F"],
        ["No", "no", "Maybe"],
        ["PhD", "Phd", "MSc"],
        ["iPhone", "IPhone", "eBay"],
    ],
)
def test_other_case_variants_are_merged(encode, column_file, levels):
    path = column_file(levels * 10)
    encoded = encode(path)
    assert sorted(get_level_counts(encoded).values()) == [10, 20]
    assert f"separates them): x ({'/'.join(sorted(levels[:2]))})" in encoded.notes
    assert len(encode(path, case_sensitive=True).names) == 3


def test_unseen_case_variant_matches_a_level_only_if_unambiguous(encode, column_file):
    encoder = encode(column_file(["Ab3X", "aB3x", "q7Zk"] * 10)).encoder
    (batch,) = encode_rows(
        encoder_from_dict(json.loads(json.dumps(encoder.to_dict()))), {"x": ["Q7ZK", "ab3x", "aB3x"]}
    )
    assert batch.unseen_counts == {"x": 1}
    assert batch.block.X.indices.tolist() == [2, 3, 1]
    with open_update_data(encoder, {"x": ["AB3x"], "y": [1]}, None, Settings(), extend_vocabulary=True) as (updated, _):
        assert updated.feature_names[-1] == "x=AB3x"


def test_hashed_mixed_case_codes_are_distinct():
    codes = ["Ab7", *(f"aB{index}" for index in range(MAX_LEVELS + 500))]
    with open_training_data({"x": codes * 2, "y": np.arange(2 * len(codes))}, "y", Settings(), "auto") as (encoder, _):
        (batch,) = encode_rows(encoder, {"x": ["aB7", "Ab7"]})
    assert len(set(batch.block.X.indices)) == 2


@pytest.mark.parametrize("codes", [["APAC", "EU"], ["DE", "FR", "ZA", "Other"]])
def test_na_among_upper_case_codes_is_a_level(encode, column_file, codes):
    path = column_file(["NA", "", "n/a", *codes] * 10)
    encoded = encode(path)
    assert get_level_counts(encoded) == {"x=(missing)": 20, "x=NA": 10} | {f"x={code}": 10 for code in codes}
    assert "NA read as a level" in encoded.notes
    assert encoded.new_rows(column_file(["NA"]))[0, encoded.names.index("x=NA")] == 1
    assert encoded.new_rows(column_file(["NA"]), keep_default_missing=True)[0, 0] == 1
    path = column_file(["NA", "", "n/a", *codes] * 10)
    for options in ({"keep_default_missing": True}, {"missing": ["NA"]}):
        assert get_level_counts(encode(path, **options))["x=(missing)"] == 30
    assert get_level_counts(encode(path, keep_default_missing=False))["x=n/a"] == 10


def test_na_is_a_level_in_a_batch_of_only_na(encode, write):
    path = write("x,y\n" + "NA,1.5\n" * 20_000 + "EU,2.5\n" * 10)
    assert get_level_counts(encode(path, memory="1MB")) == {"x=EU": 10, "x=NA": 20_000}


@pytest.mark.parametrize("levels", [["yes", "no"], ["YES", "NO"], ["Y", "N"], ["Ex", "Gd", "TA"], [1.5, 2]])
def test_na_among_other_values_is_missing(encode, column_file, levels):
    assert get_level_counts(encode(column_file([*levels, "NA"] * 10)))["x=(missing)"] == 10


def test_default_na_values_can_be_levels_but_never_numbers(encode):
    rows = {"answer": ["yes", "no", "null"], "x": ["1", "NA", "3"], "code": [1.0, 2.0, np.nan], "y": [1.5, 2, 3]}
    encoded = encode(rows, keep_default_missing=False, categorical=["code"])
    assert encoded.names[:6] == ["answer=no", "answer=null", "answer=yes", "x", "x=(missing)", "code=(missing)"]


def test_na_in_a_target_of_upper_case_codes_needs_an_option(encode, column_file):
    path = column_file(["NA", "EU", "APAC", ""] * 10)
    with pytest.raises(DataError, match=r"'NA' in 10 rows.*`keep_default_missing=False`"):
        encode(path, "x")
    as_class = encode(path, "x", keep_default_missing=False)
    assert as_class.encoder.classes[as_class.y.astype(int)].tolist() == ["NA", "EU", "APAC"] * 10
    assert len(as_class.new_rows(path, labeled=True)) == 30
    assert len(encode(path, "x", keep_default_missing=True).y) == 20
    assert len(encode(column_file(["NA", "yes", "no"] * 10), "x").y) == 20


@pytest.mark.parametrize("ids", [[*range(100), 99], [f"c{index}" for index in [*range(97), 1, 2, 3, 4]]])
def test_a_nearly_distinct_id_is_dropped(encode, ids):
    frame = pd.DataFrame({"id": ids, "x": np.arange(101) / 7, "y": np.arange(101) // 51})
    assert encode(frame).names == ["x"]
    assert len(encode(frame, features=["id", "x"]).names) > 1


@pytest.mark.parametrize("numbers", [range(1, 61), range(60), [*range(30), *range(30)]])
def test_an_unnamed_first_column_that_counts_rows_is_dropped(encode, write, numbers):
    frame = pd.DataFrame({"1": numbers, "2": np.arange(60) / 7, "3": np.arange(60) // 30})
    encoded = encode(write(frame.to_csv(header=False, index=False)), 3)
    assert encoded.names == ["2"]
    assert "Left out as ids" in encoded.notes
    encode(frame, "3").assert_same(encoded)
    assert encode(frame, "3", numeric=["1"]).names == ["1", "2"]


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("day", range(1, 61)), ("1", range(1960, 2020)), ("1", range(0, 300, 5)), ("1", [*range(12)] * 5)],
)
def test_other_first_columns_that_count_up_are_features(encode, name, numbers):
    frame = pd.DataFrame({name: numbers, "2": np.arange(60) / 7, "3": np.arange(60) // 30})
    assert encode(frame, "3").names == [name, "2"]


def test_row_numbers_stay_if_they_are_the_only_feature(encode, write):
    assert encode(write("".join(f"{row},{2 * row}.5\n" for row in range(1, 30))), 2).names == ["1"]


def test_a_target_with_a_different_text_in_every_row_is_rejected(encode, column_file):
    path = column_file([f"{index}.5 model mark {index}" for index in range(12)])
    with pytest.raises(DataError, match=r"different text in every row.*`separator`.*`categorical`"):
        encode(path, "x")
    assert len(encode(path, "x", categorical=["x"]).encoder.classes) == 12


def test_long_invalid_cell_is_quoted_in_full_so_that_it_can_be_declared_missing(encode, column_file):
    invalid_cell = "unreadable " * 23 + "xy"
    path = column_file([*WEIGHTS, invalid_cell])
    with pytest.raises(DataError, match=f"'{invalid_cell}'.*`missing`"):
        encode(path)
    assert encode(path, missing=[invalid_cell]).names == ["x", "x=(missing)"]
    with pytest.raises(DataError, match=r"1,275 characters that start with '.{60}'. Correct the cell, or train"):
        encode(column_file([*WEIGHTS, invalid_cell * 5]))


def test_cluster_and_streamed_file_infer_the_same_schemas_as_a_frame(tmp_path):
    row_count = 6000
    frame = pd.DataFrame(
        {
            "zip": np.repeat(["94110", "10001", "02116"], row_count // 3),
            "userId": np.arange(row_count) % 5,
            "genotype": np.repeat(["AA", "Aa", "aa"], row_count // 3),
            "region": np.repeat(["NA", "EU"], row_count // 2),
            "born": pd.date_range("1940-01-20", periods=row_count, freq="3D").strftime("%m/%d/%y"),
            "y": np.arange(row_count) / 2,
        }
    )
    for index in range(3):
        frame[2000 * index : 2000 * (index + 1)].to_csv(tmp_path / f"part{index}.csv", index=False)
    expected = schuss.train(frame, "y").encoder
    for options in ({"memory": "1MB"}, {"cluster": 1}):
        encoder = schuss.train(tmp_path / "part*.csv", "y", **options).encoder
        assert (encoder.column_schemas, encoder.feature_names) == (expected.column_schemas, expected.feature_names)


def test_a_format_1_checkpoint_keeps_the_earlier_inference():
    rows = {
        "zip": ["00501", "10001"] * 6,
        "store_id": [1, 2, 3] * 4,
        "weight": ["1.5kg", "2.5kg"] * 6,
        "genotype": ["AA", "Aa", "AA"] * 4,
        "region": ["NA", "EU"] * 6,
        "declared": pa.array(["1", "2"] * 6).dictionary_encode(),
        "month": ["2018-01", "2018-02"] * 6,
        "wait": ["00:01:30", "00:02:00"] * 6,
        "y": np.arange(12) / 2,
    }
    with open_training_data(rows, "y", Settings(defaults_version=1), "auto") as (encoder, _):
        assert " ".join(encoder.feature_names) == (
            "zip store_id weight=1.5kg weight=2.5kg genotype=AA region=(missing) region=EU declared "
            "month=2018-01 month=2018-02 wait:hour=00"
        )


@pytest.mark.parametrize(
    "labels",
    [
        [f"model {index % 3} mark {index}" for index in range(30)],
        [f"{make} {model}" for make in ("Mazda", "Fiat", "Ford", "Saab") for model in ("RX4", "Sport", "Wagon", "GT")],
        [f"Order {index}" for index in range(500)],
    ],
)
def test_row_labels_are_dropped_and_do_not_enable_the_penalty(labels):
    a, b = np.random.default_rng(0).uniform(1, 99, (2, len(labels)))
    rows = {"label": labels, "a": a, "b": b, "y": 2 * a - b}
    model = schuss.train(rows, "y")
    assert model.feature_names == ["a", "b"]
    assert model.coef == pytest.approx([2, -1])
    for options in ({"text": ["label"]}, {"features": ["label", "a"]}, {"ignore": ["a", "b"]}):
        assert any(name.startswith("label#") for name in schuss.train(rows, "y", **options).feature_names)
    with open_training_data(rows, "y", Settings(defaults_version=1), "auto") as (encoder, _):
        assert any(name.startswith("label#") for name in encoder.feature_names)


@pytest.mark.parametrize(
    "texts",
    [
        [f"the parcel came after {index} days" for index in range(30)],
        [f"{title} Smith{index}" for title in ("Mr", "Mrs") for index in range(60)],
        [f"very good{index % 20}" for index in range(30)],
    ],
)
def test_long_numerous_or_repeated_texts_are_not_row_labels(encode, texts):
    encoded = encode({"note": texts, "a": np.arange(len(texts)) % 7, "y": np.arange(len(texts))})
    assert any(name.startswith("note#") for name in encoded.names)


@pytest.mark.parametrize(
    ("name", "values"),
    [("age", [5, 34, 71] * 10), ("TotalAmount", list(range(7, 300, 10))), ("market_cap", [10**17, 5 * 10**16, 7] * 10)],
)
def test_padded_or_long_integers_under_the_name_of_a_quantity_are_numbers(encode, write, name, values):
    width = len(str(max(values)))
    body = "".join(f"{value:0{width}},{index}\n" for index, value in enumerate(values))
    path = write(f"{name},y\n{body}")
    assert encode(path).column(name) == values
    assert encode(path, name).encoder.classes is None


def test_padded_integers_are_codes_if_a_quantity_only_qualifies_the_name(encode, write):
    path = write("age_group,y\n" + "01,1\n02,5\n10,2\n" * 4)
    assert encode(path).names == ["age_group=01", "age_group=02", "age_group=10"]


@pytest.mark.parametrize("levels", [["3G", "4G", "5G"], ["1980s", "1990s", "2000s"], ["20s", "30s", "40s"]])
def test_generations_and_decades_are_levels(encode, column_file, levels):
    assert encode(column_file(levels * 4)).names == [f"x={level}" for level in levels]


@pytest.mark.parametrize(
    ("cells", "expected"), [(["3g", "4g", "5g"], [3, 4, 5]), (["10s", "25s", "30s"], [10, 25, 30])]
)
def test_grams_and_seconds_are_numbers(encode, column_file, cells, expected):
    assert encode(column_file(cells * 4)).column("x") == expected * 4


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("unpadded_count", [100, 30_000])
def test_padded_codes_are_found_after_the_first_rows(encode, write, line_end, unpadded_count):
    codes = ["7", "120"] * unpadded_count + ["007", "012"] * (unpadded_count // 5)
    lines = ["branch,visits,y", *(f"{code},{index % 12},{index}" for index, code in enumerate(codes)), ""]
    encoded = encode(write(line_end.join(lines)))
    assert encoded.names == ["branch=007", "branch=012", "branch=120", "branch=7", "visits"]


@pytest.mark.parametrize("name", ["week_no", "DayNo", "fiscal_period_nr"])
@pytest.mark.parametrize("repeat_count", [1, 3])
def test_a_calendar_counter_is_a_number(encode, name, repeat_count):
    values = list(range(1, 53)) * repeat_count
    assert encode({name: values, "y": values}).column(name) == values


@pytest.mark.parametrize(("name", "options"), [("date", {}), ("OrderDate", {}), ("sold", {"dates": ["sold"]})])
def test_compact_dates_are_dates(write, name, options):
    days = pd.date_range("2020-01-01", periods=700).strftime("%Y%m%d")
    path = write(f"{name},y\n" + "".join(f"{day},{index}\n" for index, day in enumerate(days)))
    model = schuss.train(path, "y", **options)
    assert model.predict({name: [20201231, 20210101]}) == pytest.approx([365, 366])
    with pytest.raises(DataError, match=r"holds dates.*'20210230'"):
        model.predict({name: [20210230]})


@pytest.mark.parametrize(
    ("name", "last_value"), [("revenue", 20200103), ("sales_to_date", 20200103), ("date", 20201340)]
)
def test_eight_digit_numbers_need_a_date_name_and_valid_dates_to_be_dates(encode, name, last_value):
    values = [20200101, 20200102, last_value]
    assert encode({name: values, "y": [1, 2, 3]}).column(name) == values
