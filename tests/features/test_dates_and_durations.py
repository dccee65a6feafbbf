"""Trends outside the training range, periods, two-digit years, time zones and durations."""

import warnings

import numpy as np
import pandas as pd
import pytest

import schuss
from schuss.errors import DataError, DataWarning
from schuss.features.datasets import encoder_from_dict, open_update_data
from schuss.options import Settings

DAYS_PER_YEAR = 365.2425


def get_trend_dates(encoded, rows=None):
    """Return the dates that the first feature, a trend in years, stands for."""
    years = (encoded.X if rows is None else encoded.new_rows(rows))[:, 0]
    return pd.to_datetime(np.round(years * DAYS_PER_YEAR), unit="D").strftime("%Y-%m-%d").tolist()


@pytest.mark.parametrize("day_count", [7, 200])
def test_the_trend_of_a_span_under_a_year_is_constant_outside_it(day_count):
    rng = np.random.default_rng(0)
    offsets = rng.integers(day_count, size=1000)
    y = 50 - 2 * offsets + rng.normal(size=1000)
    model = schuss.train({"day": pd.Timestamp("2024-01-01") + pd.to_timedelta(offsets, "D"), "y": y}, "y")
    with pytest.warns(DataWarning) as caught:
        predictions = model.predict({"day": ["2024-12-02", "2030-12-02", "2020-12-07"]})
    assert any("range" in str(warning.message) and "3 in 'day'" in str(warning.message) for warning in caught)
    assert y.min() <= predictions.min() <= predictions.max() <= y.max()
    assert predictions[0] == pytest.approx(predictions[1])


def test_a_longer_trend_extends_by_half_its_span_and_grows_with_updates(encode):
    encoded = encode({"day": ["2020-01-01", "2020-06-15", "2022-01-02"], "y": [1.5, 2, 3]})
    new_rows = {"day": ["2022-12-30", "2030-01-01", "1990-01-01"]}
    assert get_trend_dates(encoded, new_rows) == ["2022-12-30", "2023-01-03", "2018-12-31"]
    with open_update_data(
        encoded.encoder, {"day": ["2029-01-01"], "y": [4]}, None, Settings(), extend_vocabulary=True
    ) as (updated, _):
        assert get_trend_dates(encoded._replace(encoder=updated), new_rows)[1] == "2030-01-01"
    unlimited_record = encoded.encoder.to_dict()
    unlimited_record["terms"][0]["value_range"] = None
    assert get_trend_dates(encoded._replace(encoder=encoder_from_dict(unlimited_record)), new_rows) == new_rows["day"]


@pytest.mark.parametrize("make_table", [pd.DataFrame, dict])
def test_numbers_far_out_of_range_are_counted_and_still_extrapolated(make_table):
    model = schuss.train(make_table({"kg": [1.0, 2, 3], "y": [10.0, 20, 30]}), "y")
    with pytest.warns(DataWarning, match="range.*1 in 'kg'"):
        assert model.predict(make_table({"kg": [2.0, 1250]})) == pytest.approx([20, 12_500])
    with warnings.catch_warnings(action="error"):
        assert model.predict(make_table({"kg": [-5.0, 10]})) == pytest.approx([-50, 100])


@pytest.mark.parametrize(
    ("frequency", "pattern"),
    [
        *(("M", pattern) for pattern in ("%Y-%m", "%m/%Y", "%b %Y", "%B, %Y", "%Y %b", "%YM%m", "%Y-%m-01", None)),
        *(("Q", pattern) for pattern in ("%Y-Q%q", "Q%q %Y", None)),
        ("W", None),
    ],
)
def test_periods_are_dates(encode, frequency, pattern):
    periods = pd.period_range("2018-01-01", periods=24, freq=frequency)
    encoded = encode(pd.DataFrame({"x": periods.strftime(pattern) if pattern else periods, "y": np.arange(24) / 2}))
    assert get_trend_dates(encoded) == periods.start_time.strftime("%Y-%m-%d").tolist()
    assert all(name.startswith("x:month=") for name in encoded.names[1:])


@pytest.mark.parametrize(("start", "pattern"), [("2018-01", "%b-%y"), ("1998-07", "%B %y"), ("1955-01", "%b-%y")])
def test_consecutive_months_with_two_digit_years_are_dates(encode, column_file, start, pattern):
    months = pd.period_range(start, periods=60, freq="M")
    expected = months.start_time.strftime("%Y-%m-%d").tolist()
    encoded = encode(column_file(months[:48].strftime(pattern)))
    assert get_trend_dates(encoded) == expected[:48]
    assert get_trend_dates(encoded, {"x": [months[-1].strftime(pattern)]}) == expected[-1:]


@pytest.mark.parametrize(
    "levels",
    [
        ["2008-09", "2009-10", "2010-11", "2011-12"],
        pd.date_range("2021-01-01", "2021-12-31").strftime("%b-%d").tolist(),
        pd.date_range("2021-01-01", "2021-12-31", freq="SMS").strftime("%b-%d").tolist(),
        [f"Dec-{number}" for number in range(40, 70)],
    ],
    ids=["seasons", "days", "semimonthly", "codes"],
)
def test_seasons_and_days_that_resemble_months_are_levels(encode, column_file, levels):
    assert sorted(encode(column_file(levels * 10)).names) == sorted(f"x={level}" for level in levels)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["2008-09", "2009-10", "2009-11"], {}, ["2008-09-01", "2009-10-01", "2009-11-01"]),
        (["2008-09", "2009-10"], {"dates": ["x"]}, ["2008-09-01", "2009-10-01"]),
        (["Jan-18", "Mar-21"], {"dates": ["x"]}, ["2018-01-01", "2021-03-01"]),
    ],
)
def test_other_values_or_the_dates_option_resolve_ambiguous_months(encode, column_file, cells, options, expected):
    assert get_trend_dates(encode(column_file(cells), **options)) == expected


def test_iso_weeks_are_dates(encode, column_file):
    assert get_trend_dates(encode(column_file(["2020-W53", "2021W01"]))) == ["2020-12-28", "2021-01-04"]


def test_a_monthly_trend_is_forecast_a_year_ahead():
    months = pd.period_range("2018-01", periods=48, freq="M").strftime("%Y-%m")
    rows = {"month": months, "y": 100.0 + 2 * np.arange(48)}
    model = schuss.train(rows, "y")
    assert model.evaluate(rows)["r2"] > 0.999
    assert model.predict({"month": ["2022-12"]}) == pytest.approx(218, abs=3)


@pytest.mark.parametrize("levels", [["2011-12", "2012-13", "2013-14"], ["4021-01", "4021-02"], ["Q1", "Q2"]])
def test_codes_that_resemble_periods_are_levels(encode, column_file, levels):
    assert encode(column_file(levels * 10)).names == [f"x={level}" for level in levels]


@pytest.mark.parametrize(
    ("first_year", "last_year", "pattern", "options"),
    [
        (1940, 1999, "%m/%d/%y", {}),
        (1930, 2005, "%d-%b-%y", {}),
        (1945, 1960, "%d.%m.%y", {}),
        (1940, 1999, "%d/%m/%y", {"date_format": "%d/%m/%y"}),
        (1995, 2024, "%m/%d/%y", {}),
        (2024, 2050, "%m/%d/%y", {}),
    ],
)
def test_two_digit_years_form_one_span(encode, first_year, last_year, pattern, options):
    dates = pd.date_range(f"{first_year}-01-20", f"{last_year}-12-31", freq="100D")
    encoded = encode({"x": dates.strftime(pattern), "y": np.arange(len(dates)) / 2}, **options)
    expected = dates.strftime("%Y-%m-%d").tolist()
    assert get_trend_dates(encoded) == expected
    assert get_trend_dates(encoded, {"x": dates[:1].strftime(pattern)}) == expected[:1]
    assert f"Two-digit years: x ({first_year} to {last_year})" in encoded.notes


def test_two_digit_years_that_fill_a_century_are_rejected(encode, column_file):
    with pytest.raises(DataError, match="two-digit years that cover most of a century"):
        encode(column_file([f"01/20/{year:02}" for year in range(100)]))
    assert get_trend_dates(encode(column_file(["01/20/70", "01/20/24"]))) == ["1970-01-20", "2024-01-20"]


def test_a_date_format_needs_no_year(encode, column_file):
    with warnings.catch_warnings(action="error"):
        encoded = encode(column_file(["31/01", "29/02", "15/03"]), date_format="%d/%m")
    assert get_trend_dates(encoded) == ["1900-01-31", "1900-02-28", "1900-03-15"]


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Kolkata", "UTC"])
@pytest.mark.parametrize("pattern", [None, "%Y-%m-%dT%H:%M:%S%z", "%d %b %Y %H:%M %z"])
def test_calendar_features_are_in_local_time(encode, zone, pattern):
    times = pd.date_range("2021-02-25", periods=300, freq="5h", tz=zone)
    encoded = encode(pd.DataFrame({"x": times.strftime(pattern) if pattern else times, "y": np.arange(300) / 2}))
    assert encoded.column("x:hour=09") == (times.hour == 9).tolist()
    assert encoded.column("x:weekday=Mon") == (times.day_name() == "Monday").tolist()
    assert encoded.column("x:month=Mar") == (times.month == 3).tolist()


@pytest.mark.parametrize("zone", ["America/New_York", "UTC"])
def test_new_times_are_converted_to_the_zone_of_training(encode, zone):
    frame = pd.DataFrame({"x": pd.date_range("2021-02-25", periods=300, freq="5h", tz=zone), "y": np.arange(300) / 2})
    encoded = encode(frame)
    in_tokyo = frame.assign(x=frame.x.dt.tz_convert("Asia/Tokyo"))
    for rows in (in_tokyo, in_tokyo.astype({"x": str})):
        np.testing.assert_allclose(encoded.new_rows(rows), encoded.X)


def test_times_in_utc_are_rejected_if_training_had_only_distant_offsets(encode, column_file):
    new_york = encode(column_file(["2021-01-01T09:00-05:00", "2021-07-01T10:00-04:00"]))
    with pytest.raises(DataError, match="row 0 of the data is in UTC"):
        new_york.new_rows({"x": ["2021-01-01T14:00Z"]})
    london = encode(column_file(["2021-07-01T09:00+01:00", "2021-07-02T10:00+01:00"]))
    assert london.new_rows({"x": ["2021-12-01T09:00Z"]})[0, london.names.index("x:hour=09")] == 1


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", ["00:01:05", "00:59:30.5"], [65, 3570.5]),
        ("elapsed", ["01:01:05", "13:00:00"], [3665, 46_800]),
        ("x", ["26:03:04", "1:00:00", "59:30"], [93_784, 3600, 3570]),
        ("x", ["1 day, 2:03:04", "0 days 00:00:05", "-1 days +23:00:00"], [93_784, 5, -3600]),
        ("x", ["PT1H5M", "P1DT2S", "1h 30m", "45m"], [3900, 86_402, 5400, 2700]),
        ("x", ["45:12", "3:05"], [2712, 185]),
    ],
)
def test_durations_are_numbers(encode, column_file, name, cells, expected):
    encoded = encode(column_file(cells, name))
    assert encoded.column(name) == expected
    assert encoded.new_rows({name: expected})[:, 0].tolist() == expected
    assert encode(column_file(cells * 2, name), name, "regression").y.tolist() == expected * 2


def test_typed_durations_and_their_text_are_interchangeable(encode):
    frame = pd.DataFrame({"x": pd.to_timedelta([90, 90_000], "s"), "y": [1.5, 2]})
    assert encode(frame).new_rows(frame.astype({"x": str}))[:, 0].tolist() == [90, 90_000]


def test_hours_are_not_mixed_with_durations_of_two_fields(encode, column_file):
    with pytest.raises(DataError, match="'1:30:00'"):
        encode(column_file(["45:12", "3:05"])).new_rows({"x": ["1:30:00"]})


def test_times_of_day_keep_their_hours_and_minutes(encode, column_file):
    assert encode(column_file(["08:00", "17:00"])).names == ["x:hour=08", "x:hour=17"]
    path = column_file(["08:30", "17:45"])
    assert encode(path).names == ["x:hours", "x:hour=08", "x:hour=17"]
    assert encode(path).column("x:hours") == [8.5, 17.75]
    assert encode(path, numeric=["x"]).column("x") == [510, 1065]
    assert "x:hour=00" in encode(column_file(["00:10:00", "00:20:00"]), dates=["x"]).names
