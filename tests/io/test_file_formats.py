"""Directories, workbooks and Arrow sources give the values that their writers stored."""

import datetime
import uuid
import zipfile

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import schuss
from schuss.errors import DataError
from schuss.features.datasets import encode_rows
from schuss.io.paths import expand_paths

TABLE = pa.table({"x": [1.5, 2.0, 4.0, 8.0], "region": ["a/b", "a/b", "south", None], "y": [3.0, 5.0, 6.0, 9.0]})


def read_passthrough_column(encode, data, name):
    """Return the column ``name`` as `predict --keep` would write it. ``data`` must have a column ``x``."""
    encoder = encode({"x": [1.5, 2.5], "y": [1.5, 3.5]}).encoder
    return [
        cell
        for batch in encode_rows(encoder, data, keep=[name])
        for cell in batch.passthrough_columns[name].to_pylist()
    ]


@pytest.fixture
def nested_directory(tmp_path):
    for number, name in enumerate(["a.csv", "2023/b.csv", "2024/01/c.csv"]):
        path = tmp_path / "tree" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"x,y\n{number},1.5\n{number},{number}\n")
    return tmp_path / "tree"


@pytest.mark.parametrize(("pattern", "row_count"), [("**/*.csv", 6), ("**", 6), ("", 6), ("*.csv", 2), ("*/*.csv", 2)])
def test_pattern_matches_each_file_once(encode, nested_directory, pattern, row_count):
    assert len(encode(nested_directory / pattern).y) == row_count


def test_format_1_checkpoint_matches_one_directory_level(nested_directory):
    assert [file.path for file in expand_paths([nested_directory / "**/*.csv"], 1)] == [
        str(nested_directory / "2023/b.csv")
    ]


@pytest.fixture
def hive_directory(tmp_path):
    path = tmp_path / "run=7" / "lake"
    pq.write_to_dataset(TABLE, path, partition_cols=["region"], basename_template="part{i}.parquet")
    (path / "_SUCCESS").touch()
    (path / "region=south" / ".part0.parquet.crc").write_bytes(b"crc")
    return path


@pytest.mark.parametrize("pattern", ["", "*/*.parquet", "*", "**/*", None])
def test_hive_partition_is_a_column(encode, hive_directory, pattern):
    encoded = encode(sorted(hive_directory.glob("*/*.parquet")) if pattern is None else hive_directory / pattern)
    expected = encode(TABLE)
    assert encoded.names == expected.names
    np.testing.assert_array_equal(encoded.X[encoded.y.argsort()], expected.X)
    np.testing.assert_array_equal(encoded.new_rows(hive_directory / "region=south" / "part0.parquet"), expected.X[2:3])


def test_cluster_reads_partition_columns(hive_directory):
    model = schuss.train(hive_directory, "y", cluster=1)
    assert model.feature_names == schuss.train(TABLE, "y").feature_names


def test_table_with_a_transaction_log_is_rejected(encode, hive_directory):
    (hive_directory / "_delta_log").mkdir()
    with pytest.raises(DataError, match="Delta Lake"):
        encode(hive_directory)


class ArrowStream:
    def __arrow_c_stream__(self, requested_schema=None):
        return TABLE.__arrow_c_stream__(requested_schema)


def save_feather(path):
    pyarrow.feather.write_feather(TABLE, path, chunksize=3)
    return path


def save_ipc_stream(path):
    with pa.ipc.new_stream(str(path), TABLE.schema) as writer:
        writer.write_table(TABLE)
    return path


def save_ods(path):
    TABLE.to_pandas().to_excel(path.with_suffix(".ods"), index=False)
    return path.with_suffix(".ods")


SOURCES = {
    "stream": lambda path: ArrowStream(),
    "duckdb": lambda path: duckdb.from_arrow(TABLE),
    "dataset": lambda path: pyarrow.dataset.dataset(save_feather(path), format="feather"),
    "feather": save_feather,
    "ipc stream": save_ipc_stream,
    "ods": save_ods,
}


@pytest.mark.parametrize("source", SOURCES)
def test_source_gives_the_rows_of_the_table(encode, tmp_path, source):
    data = SOURCES[source](tmp_path / "table")
    expected = encode(TABLE)
    encode(data).assert_same(expected)
    np.testing.assert_array_equal(expected.new_rows(data), expected.X)


@pytest.mark.parametrize("make_column", [pd.Series, pl.Series])
def test_series_that_exports_a_stream_is_still_an_array(make_column):
    assert schuss.train(make_column([1.0, 2.0, 4.0]), [3, 5, 9]).coef.ravel() == pytest.approx([2])


def test_truncated_feather_file_is_rejected(encode, tmp_path):
    path = save_feather(tmp_path / "table")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DataError, match="Cannot read"):
        encode(path)


def test_struct_fields_are_columns_unless_the_struct_is_ignored(encode, tmp_path):
    users = [{"age": 30, "home": {"floor": 1}}, None, {"age": 50, "home": {"floor": 3}}, {"age": 40, "home": None}]
    table = TABLE.append_column("user", pa.array(users))
    pq.write_table(table, path := tmp_path / "table.parquet")
    for data in (path, table):
        assert encode(data).column("user.age") == [30, 40, 50, 40]
        assert encode(data).column("user.home.floor") == [1, 2, 3, 2]
        encode(data, ignore=["user"]).assert_same(encode(TABLE))


def test_uuid_is_read_in_canonical_form(encode, tmp_path):
    keys = [uuid.uuid5(uuid.NAMESPACE_OID, name) for name in "abc"]
    table = TABLE.append_column("key", pa.array([*(key.bytes for key in keys), None], pa.uuid()))
    pq.write_table(table, path := tmp_path / "table.parquet", store_schema=False)
    assert read_passthrough_column(encode, path, "key")[:3] == list(map(str, keys))
    assert read_passthrough_column(encode, table[1:], "key") == [str(keys[1]), str(keys[2]), None]


@pytest.mark.parametrize("frequency", ["Y", "M", "Q", "Q-MAR", "W", "W-WED", "D", "h", "min"])
def test_parquet_periods_are_read_as_in_a_frame(encode, tmp_path, frequency):
    frame = TABLE.to_pandas().assign(period=pd.period_range("2018-01", periods=4, freq=frequency))
    frame.to_parquet(path := tmp_path / "table.parquet")
    assert read_passthrough_column(encode, path, "period") == list(map(str, frame.period))
    encode(path).assert_same(encode(frame))


@pytest.mark.parametrize("year", [1500, 2020, 9999])
def test_int96_timestamp_is_read_as_written(encode, tmp_path, year):
    table = pa.table({"x": [1], "end": pa.array([datetime.datetime(year, 12, 31, 8)], pa.timestamp("us"))})
    pq.write_table(table, path := tmp_path / "table.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_passthrough_column(encode, path, "end")[0].startswith(f"{year}-12-31 08:00:00")


@pytest.mark.parametrize(
    "values",
    [
        ["12345678901234567891", "12345678901234567892"],
        ["9007199254740993", "1.50"],
        ['"2024-01-31T00:30:00+02:00"', '"2024-02-01"'],
        ['"007"', "1.0E3"],
    ],
)
def test_passthrough_json_value_is_verbatim(encode, write, values):
    path = write("".join(f'{{"x": 2, "key": {value}, "user": {{"at": {value}, "age": 3}}}}\n' for value in values))
    for name in ("key", "user.at"):
        assert read_passthrough_column(encode, path, name) == [value.strip('"') for value in values]
    assert read_passthrough_column(encode, path, "user.age") == ["3", "3"]


def test_json_array_error_names_the_format(encode, write):
    with pytest.raises(DataError, match="is a JSON array"):
        encode(write('[\n  {"x": 1, "y": 2}\n]'))


def save_sheet(path, rows, *merged_ranges):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cells in merged_ranges:
        workbook.active.merge_cells(cells)
    workbook.save(path)
    return path


@pytest.mark.parametrize(("margin", "merged_ranges"), [(0, ["A2:A3"]), (1, ["B2:C2", "B4:B5"])])
def test_merged_cell_is_filled_down_and_empty_cell_stays_missing(encode, tmp_path, margin, merged_ranges):
    rows = [["site", "y"], ["north", 1], [None, 2], ["south", 3], [None, 5]]
    rows = [[], [None, "Title"], *([None, *row] for row in rows)] if margin else rows
    encoded = encode(save_sheet(tmp_path / "book.xlsx", rows, *merged_ranges))
    assert encoded.column("site=north") == [1, 1, 0, 0]
    assert encoded.column("site=(missing)") == [0, 0, 0, 1]


def test_merged_ods_cell_is_filled_down(encode, tmp_path):
    frame = pd.DataFrame({"site": ["north", "north", "south"], "x": [1, 2, 4], "y": [1, 2, 5]})
    frame.set_index(["site", "x"]).to_excel(path := tmp_path / "book.ods")
    encode(path).assert_same(encode(frame))


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!"])
def test_spreadsheet_error_is_rejected_as_in_csv(encode, tmp_path, error):
    rows = [["x", "y"], *([n + 0.5, n] for n in range(30)), ["#N/A", 1]]
    assert sum(encode(save_sheet(tmp_path / "book.xlsx", rows)).column("x=(missing)")) == 1
    with pytest.raises(DataError, match=f"row 33 of .* has '{error}'"):
        encode(save_sheet(tmp_path / "book.xlsx", [*rows, [error, 2]]))


def test_ods_error_is_rejected(encode, tmp_path):
    pd.DataFrame({"x": [*range(30), "ERROR"], "y": range(31)}).to_excel(source := tmp_path / "a.ods", index=False)
    namespace = b"urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"
    error = b'office:string-value="" xmlns:calcext="%s" calcext:value-type="error"' % namespace
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(path := tmp_path / "b.ods", "w") as changed:
        for name in original.namelist():
            content = original.read(name).replace(b'office:string-value="ERROR"', error)
            changed.writestr(name, content.replace(b"ERROR", b"#DIV/0!"))
    with pytest.raises(DataError, match=r"row 32 of .* has '#DIV/0!'"):
        encode(path)


def test_sheet_duration_is_a_number_of_seconds(encode, tmp_path):
    seconds = [90, 3600, 100_000, 754.5]
    rows = [["elapsed", "y"], *([datetime.timedelta(seconds=value), value] for value in seconds)]
    assert encode(save_sheet(tmp_path / "book.xlsx", rows)).column("elapsed") == seconds


def test_new_workbooks_inherit_sheet_and_skip_rows(tmp_path):
    rows = [["two\nlines", 0], ["x", "y"], [1, 2], [2, 4], [4, 8]]
    workbook = openpyxl.load_workbook(path := save_sheet(tmp_path / "book.xlsx", rows))
    workbook.copy_worksheet(workbook.active).title = "Final"
    workbook.active["A3"] = 100
    workbook.save(path)
    model = schuss.train(path, "y", sheet="Final", skip_rows=1)
    assert model.predict(path) == pytest.approx([2, 4, 8])
    assert model.predict(save_sheet(tmp_path / "other.xlsx", rows[1:])) == pytest.approx([2, 4, 8])
