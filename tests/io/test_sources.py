"""The same rows give the same encoding from every kind of source."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.datasets import dump_svmlight_file

from schuss.errors import DataError, SchussError
from schuss.features.datasets import open_update_data
from schuss.options import Settings


@pytest.mark.parametrize("task", ["auto", "classification", "regression"])
@pytest.mark.parametrize("target", ["y", "Y", "series", "array", "floats", "masked"])
@pytest.mark.parametrize("change", [{}, {"a": [1, np.nan, 2, 4] * 3}, {"id": range(12)}, {"y": [0, 1, 2, np.nan] * 3}])
def test_numeric_frame_fast_path_matches_general_path(encode, change, target, task):
    numbers = {"a": np.linspace(0, 1, 12, dtype="f4"), "y": np.arange(12, dtype="i1") % 3, "b": np.arange(12) ** 2}
    frame = pd.DataFrame(numbers | change)
    y = frame.y.to_numpy()
    target_arrays = {"series": frame.y, "array": y, "floats": y * np.float32(1), "masked": np.ma.masked_equal(y, 2)}
    as_frame, by_column = (
        encode(data, target_arrays.get(target, target), task) for data in (frame, dict(frame.items()))
    )
    as_frame.assert_same(by_column)
    first = as_frame.encoder.to_dict()
    second = by_column.encoder.to_dict()
    assert [term.pop("fill_value") for term in first["terms"]] == pytest.approx(
        [term.pop("fill_value") for term in second["terms"]]
    )
    assert first == second
    new_frame = frame.iloc[::-1, ::-1]
    new_target = target_arrays[target][::-1] if target in target_arrays else None
    open_update = partial(
        open_update_data, as_frame.encoder, target=new_target, settings=Settings(), extend_vocabulary=True
    )
    with (
        open_update(new_frame) as (encoder, source),
        open_update(dict(new_frame.items())) as (expected_encoder, expected_source),
    ):
        assert encoder.to_dict() == expected_encoder.to_dict()
        np.testing.assert_equal(vars(source.load_block(0)), vars(expected_source.load_block(0)))


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(80),
            "size": np.where(rng.random(80) < 0.1, np.nan, rng.normal(50, 9, 80).round(3)),
            "rooms": rng.integers(1, 6, 80),
            "lift": rng.random(80) < 0.5,
            "town": rng.choice(["Oslo", "Åre", "Le Mans", None], 80),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 10**4, 80), "h"),
            "advert": [" ".join(rng.choice(["big", "sunny", "old", "flat", "garden", "view"], 6)) for _ in range(80)],
            "y": rng.normal(size=80).round(4),
        }
    )


def make_pandas_writer(method, **options):
    return lambda frame, path: getattr(frame, method)(path, index=False, **options) or path


def make_compressed_writer(compress):
    return lambda frame, path: path.write_bytes(compress(frame.to_csv(index=False).encode())) and path


def compress_zip(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("table.csv", data)
    return buffer.getvalue()


def write_two_files(frame, path):
    frame[:30].to_csv(path.with_name("a.part"), index=False)
    frame[30:].iloc[:, ::-1].to_parquet(path.with_name("b.part"))
    return path.with_name("*.part")


SOURCES = {
    "csv": make_pandas_writer("to_csv"),
    "tsv": make_pandas_writer("to_csv", sep="\t"),
    "parquet": make_pandas_writer("to_parquet"),
    "jsonl": make_pandas_writer("to_json", orient="records", lines=True, date_format="iso"),
    "xlsx": make_pandas_writer("to_excel", engine="openpyxl"),
    "gzip": make_compressed_writer(gzip.compress),
    "bzip2": make_compressed_writer(bz2.compress),
    "xz": make_compressed_writer(lzma.compress),
    "zstd": make_compressed_writer(lambda data: pa.compress(data, "zstd", asbytes=True)),
    "zip": make_compressed_writer(compress_zip),
    "two files": write_two_files,
    "arrow": lambda frame, _: pa.Table.from_pandas(frame),
    "polars": lambda frame, _: pl.from_pandas(frame).with_columns(pl.col("town").cast(pl.Categorical)),
    "nullable": lambda frame, _: frame.convert_dtypes().astype({"town": "category"}),
    "objects": lambda frame, _: frame.astype(object),
    "records": lambda frame, _: frame.to_dict("records"),
    "mapping": lambda frame, _: frame.to_dict("list"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_rows(encode, frame, tmp_path, source):
    data = SOURCES[source](frame, tmp_path / "table.xlsx")
    reference = encode(frame)
    encode(data).assert_same(reference)
    np.testing.assert_allclose(reference.new_rows(data), reference.X, rtol=1e-12)


def test_frame_is_encoded_as_pandas_would(encode, frame):
    encoded = encode(frame)
    assert encoded.column("size") == pytest.approx(frame["size"].fillna(frame["size"].mean()).tolist())
    assert encoded.column("size=(missing)") == frame["size"].isna().tolist()
    assert encoded.column("lift") == frame.lift.tolist()
    assert encoded.column("town=Åre") == (frame.town == "Åre").tolist()
    assert encoded.column("town=(missing)") == frame.town.isna().tolist()
    assert encoded.column("sold:month=Mar") == (frame.sold.dt.month == 3).tolist()
    assert encoded.column("sold:weekday=Sun") == (frame.sold.dt.day_name() == "Sunday").tolist()
    assert encoded.column("sold:hour=07") == (frame.sold.dt.hour == 7).tolist()
    assert np.corrcoef(encoded.column("sold:years"), frame.sold.astype("int64"))[0, 1] == pytest.approx(1)
    assert "id" not in encoded.names


def test_one_row_of_a_frame_is_matched_by_name(encode, frame):
    encoded = encode(frame)
    np.testing.assert_allclose(encoded.new_rows(frame.iloc[3, ::-1]), encoded.X[3:4])


def test_standard_input(encode, frame, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(frame.to_csv(index=False).encode())))
    encode("-").assert_same(encode(frame))


def test_target_and_weight_may_be_arrays(encode, frame):
    weight = np.arange(80) % 3
    by_name = encode(frame.assign(w=weight), weight="w")
    encode(frame, frame.y, weight=weight).assert_same(by_name)
    encode(frame.drop(columns="y"), frame[["y"]].to_numpy(), weight=list(weight)).assert_same(by_name)
    with pytest.raises(DataError, match="80 rows, but the target has 79"):
        encode(frame, frame.y[1:])


@pytest.mark.parametrize("labels", [[0, 1], [0.0, 1.0], [False, True], ["0", "1", "2"], ["no", "yes"]])
def test_frame_labels_keep_their_type(encode, labels):
    encoded = encode(pd.DataFrame({"x": np.arange(12.0), "y": labels * (12 // len(labels))}))
    assert [(label, type(label)) for label in encoded.encoder.classes.tolist()] == [(v, type(v)) for v in labels]


def test_path_is_not_a_pattern_if_it_exists(encode, write):
    write("x,y\n9,9\n8,7\n", "k=1/a1.csv")
    assert encode(write("x,y\n1,2\n3,5\n", "k=1/a[1].csv")).X.tolist() == [[1], [3]]


def test_json_keys_may_be_late_nested_or_of_mixed_types(encode, write):
    rows = [{"a": 1, "y": 1}, {"a": "n/a", "y": 2}, {"a": "3", "b": {"c": "red"}, "y": 4}]
    encoded = encode(write("\n".join(map(json.dumps, rows))))
    assert (encoded.column("a"), encoded.column("b.c=red")) == ([1, 2, 3], [0, 0, 1])
    with pytest.raises(DataError, match="line 3 of"):
        encode(write('{"a": 1, "y": 1}\n\n{"a": 2, "y"\n'))


def test_sheet_with_target_is_chosen_and_errors_give_its_row(encode, tmp_path):
    workbook = openpyxl.Workbook()
    path = tmp_path / "book.xlsx"
    workbook.active.append(["About this workbook"])
    sheet = workbook.create_sheet("Sales")
    for row in [[], ["Sales in May"], [None, "x", "y"], *([None, n, 2.5 * n] for n in range(5))]:
        sheet.append(row)
    workbook.save(path)
    assert encode(path).column("x") == [0, 1, 2, 3, 4]
    sheet["B6"] = "two"
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(DataError, match="`sheet`"):
        encode(path)
    with pytest.raises(DataError, match=r"row 6 of .*Sales.* has 'two'"):
        encode(path, sheet="sales")


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_is_read_as_scikit_learn_wrote_it(encode, tmp_path, zero_based):
    rng = np.random.default_rng(0)
    path = str(tmp_path / "rows")
    X = rng.normal(size=(50, 7)) * (rng.random((50, 7)) < 0.3)
    y = rng.choice([-1, 1], 50)
    dump_svmlight_file(X, y, path, zero_based=zero_based, comment="generated", query_id=np.arange(50))
    encoded = encode(path, None)
    np.testing.assert_allclose(encoded.X, X)
    np.testing.assert_array_equal(encoded.encoder.classes[encoded.y.astype(int)], y)
    np.testing.assert_allclose(encoded.new_rows(X), X)
    np.testing.assert_allclose(encode(X, y).new_rows(path), X)


def test_new_libsvm_rows_may_be_narrower_or_wider(encode, write):
    encoded = encode(write("1 1:1 3:2\n-1 2:1\n1 3:1\n"), None)
    assert encoded.new_rows(write("1 1:5\n-1 9:1 2:7\n")).tolist() == [[5, 0, 0], [0, 7, 0]]


@pytest.mark.parametrize("line", ["1 2:x", "1 2:1 2:3", "1 2", "1 -2:1", "1 2:inf", "2:1", "1 99999999999:1"])
def test_error_locates_invalid_libsvm_line(encode, write, line):
    with pytest.raises(DataError, match="line 7 of"):
        encode(write("1 1:1\n-1 2:1\n\n" * 2 + line + "\n1 1:1\n"), None)


@pytest.mark.parametrize(
    "text",
    [
        "+1 1:0.5 4:2 # note\n-1 2:1e-3 3:7\n1 qid:3 1:1\n-1 10:2\n",
        'a,b,c,y\n1.5,"x, y",2024-01-31,1\n$2,z,2024-02-01,0\n,z,,1\n4,"w",2024-03-01,0\n',
        '{"a": 1, "b": {"c": "x"}, "y": 1}\n{"a": null, "y": 2.5}\n{"a": 3, "y": 4}\n',
    ],
    ids=["libsvm", "csv", "jsonl"],
)
def test_fuzzed_files_give_finite_rows_or_schuss_errors(encode, write, text):
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(300):
        data = bytearray(text.encode())
        for index in rng.integers(len(data), size=rng.integers(1, 4)):
            data[index : index + rng.integers(3)] = rng.choice(
                list(b' :,;"\n\r\t\0\xff#-+.e019{[n'), rng.integers(3)
            ).tolist()
        try:
            outcomes.add(bool(np.isfinite(encode(write(bytes(data)), None if "qid" in text else "y").X).all()))
        except SchussError:
            outcomes.add("rejected")
    assert outcomes == {True, "rejected"}


@pytest.mark.parametrize("source", ["gzip", "bzip2", "xz", "zip", "parquet", "xlsx"])
def test_truncated_file_is_rejected(encode, frame, tmp_path, source):
    path = SOURCES[source](frame, tmp_path / "table.xlsx")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DataError, match="Cannot read"):
        encode(path)


def test_na_value_matches_after_float32_rounding(encode):
    frame = pd.DataFrame({"a": np.float32([1, 2, 3, -999.9]), "y": [1.5, 2, 3, 4]})
    encoded = encode(frame, missing=[-999.9, 1e300])
    assert encoded.column("a") == [1, 2, 3, 2]
    assert encoded.column("a=(missing)") == [0, 0, 0, 1]


def test_repeating_pandas_index_in_parquet_is_not_a_feature(encode, tmp_path):
    frame = pd.DataFrame({"a": np.arange(6.0), "y": np.arange(6) / 4}, index=[0, 1, 2, 0, 1, 2])
    frame.to_parquet(tmp_path / "joined.parquet")
    encode(tmp_path / "joined.parquet").assert_same(encode(frame))
