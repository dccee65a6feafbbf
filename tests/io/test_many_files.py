"""Many small files, which are read as one table wherever that cannot change their meaning."""

import gzip
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import schuss
from schuss.io import sources
from schuss.io.table import TableHints
from schuss.options import Settings

FILE_COUNT = 12
ROWS_PER_FILE = 20

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=FILE_COUNT * ROWS_PER_FILE).round(2)
    city = rng.choice(["Oslo", "São Paulo", "Lima"], len(x))
    return pd.DataFrame({"x": x, "city": city, "y": (x + (city == "Lima") + rng.normal(size=len(x))).round(2)})


def split_rows(table):
    return [table[start : start + ROWS_PER_FILE] for start in range(0, len(table), ROWS_PER_FILE)]


def write_files(directory, contents):
    for index, content in enumerate(contents):
        (directory / f"{index:02}.csv").write_bytes(content if isinstance(content, bytes) else content.encode())


def count_tables(directory):
    with ExitStack() as stack:
        return len(sources.open_tables(directory, Settings(), TableHints(["y"]), stack))


def assert_reads_as(directory, table, **options):
    model = schuss.train(directory, "y", **options)
    expected = schuss.train(table, "y")
    assert model.feature_names == expected.feature_names
    assert_allclose(model.coef, expected.coef, atol=1e-9)
    return model


@pytest.mark.parametrize(
    "format_rows",
    [
        lambda rows: rows.to_csv(index=False),
        lambda rows: rows.to_csv(index=False).rstrip(),
        lambda rows: rows.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
        lambda rows: rows.to_csv(index=False, sep=";", decimal=","),
        lambda rows: rows.to_csv(index=False, sep="\t"),
        lambda rows: rows.to_csv(index=False, quoting=1),
        lambda rows: gzip.compress(rows.to_csv(index=False).encode()),
    ],
    ids=["plain", "no_final_newline", "windows", "decimal_comma", "tab", "quoted", "gzip"],
)
@pytest.mark.parametrize("max_cached_bytes", [1000, 10**6])
def test_files_with_one_header_are_one_series(table, tmp_path, monkeypatch, format_rows, max_cached_bytes):
    monkeypatch.setattr(sources, "MAX_CACHED_BYTES", max_cached_bytes)
    write_files(tmp_path, map(format_rows, split_rows(table)))
    assert count_tables(tmp_path) == 2
    model = assert_reads_as(tmp_path, table)
    assert_allclose(model.predict(tmp_path), model.predict(table))


@pytest.mark.parametrize(
    "format_rows",
    [
        lambda rows: rows.to_csv(index=False, sep=";", decimal=","),
        lambda rows: rows[["y", "x", "city"]].to_csv(index=False, sep=";"),
        lambda rows: "Sales report\n\n" + rows.to_csv(index=False, sep=";"),
        lambda rows: rows.to_csv(index=False, sep=";") + "Total;;\n",
        lambda rows: rows.to_csv(index=False, sep=";") + ";;\n\x1a",
        lambda rows: rows.to_json(orient="records", lines=True),
        lambda rows: rows.to_parquet(index=False),
    ],
    ids=["decimal_comma", "order", "title", "total", "blank_rows", "jsonl", "parquet"],
)
@pytest.mark.parametrize("index", [0, 5])
def test_file_that_differs_is_examined_alone(table, tmp_path, format_rows, index):
    contents = [rows.to_csv(index=False, sep=";") for rows in split_rows(table)]
    contents[index] = format_rows(split_rows(table)[index])
    write_files(tmp_path, [*contents, "x;city;y\n"])
    assert_reads_as(tmp_path, table)


def test_later_file_may_have_trailing_separators(table, tmp_path):
    contents = [rows.to_csv(index=False) for rows in split_rows(table)]
    contents[5] = contents[5].replace("\n", ",\n").replace(",\n", "\n", 1)
    write_files(tmp_path, contents)
    assert_reads_as(tmp_path, table)


def test_each_partition_keeps_its_value(table, tmp_path):
    for city, rows in table.groupby("city"):
        (tmp_path / f"city={city}").mkdir()
        write_files(tmp_path / f"city={city}", (part[["x", "y"]].to_csv(index=False) for part in split_rows(rows)))
    assert count_tables(tmp_path) == 4
    assert_reads_as(tmp_path, table)


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_small_parquet_files_give_the_model_of_one(table, tmp_path, dtype):
    write_files(tmp_path, (rows.astype({"city": dtype}).to_parquet(index=False) for rows in split_rows(table)))
    assert_reads_as(tmp_path, table)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"1,Oslo,2,3", "line 4 of .*07.csv has 4"),
        (b"x,city,y", "header is repeated in line 4 of .*07.csv"),
        (b"inf,Oslo,2", "line 4 of .*07.csv"),
        (b'1,"Oslo,2', "quote opens in line 4 of .*07.csv"),
        (b"1,S\xe3o Paulo,2", "07.csv is not utf-8"),
    ],
)
def test_error_names_the_file_and_its_own_line(table, tmp_path, line, message):
    contents = [rows.to_csv(index=False).encode() for rows in split_rows(table)]
    lines = contents[7].split(b"\n")
    contents[7] = b"\n".join([*lines[:3], line, *lines[3:]])
    write_files(tmp_path, contents)
    with pytest.raises(schuss.DataError, match=message):
        schuss.train(tmp_path, "y")


def test_error_names_the_row_of_a_concatenated_parquet_file(table, tmp_path):
    faulty = table.assign(x=table.x.mask(table.index == 7 * ROWS_PER_FILE + 2, np.inf))
    write_files(tmp_path, (rows.to_parquet(index=False) for rows in split_rows(faulty)))
    with pytest.raises(schuss.DataError, match=r"row 3 of .*07\.csv"):
        schuss.train(tmp_path, "y")


@pytest.mark.parametrize("padded_index", [0, 1])
def test_trailing_separators_in_only_one_file(tmp_path, table, padded_index):
    contents = [rows.to_csv(index=False) for rows in split_rows(table)]
    contents[padded_index] = contents[padded_index].replace("\n", ",\n")
    write_files(tmp_path, contents)
    assert_reads_as(tmp_path, table)
