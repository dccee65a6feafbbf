"""The formats in which ``schuss predict`` writes its output."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import schuss


@pytest.fixture
def model(tmp_path):
    model = schuss.train(pd.DataFrame({"x": [1.0, 2, 3, 4, 5, 6], "y": [1, 2, 1, 2, 2, 2]}), "y")
    model.save(tmp_path / "model.schuss")
    return model


@pytest.mark.parametrize(("extension", "codec"), [("gz", "gzip"), ("bz2", "bz2"), ("zst", "zstd")])
def test_compressed_csv_equals_plain_csv(command, model, tmp_path, extension, codec):
    (tmp_path / "new.csv").write_text("id,x\n007,1.5\n008,4\n")
    arguments = "predict", "model.schuss", "new.csv", "--keep", "id", "--proba"
    assert command(*arguments, "-o", f"out.csv.{extension}").returncode == 0
    with pa.input_stream(tmp_path / f"out.csv.{extension}", codec) as stream:
        assert stream.read().decode() == command(*arguments).stdout


def test_parquet_keeps_the_types_of_copied_columns(command, model, tmp_path):
    rows = pa.table(
        {
            "id": pa.array([2**62 + 1, None]),
            "day": [datetime.date(2024, 2, 29), None],
            "amount": [decimal.Decimal("1.10"), decimal.Decimal("-3.00")],
            "note": [" =SUM(A1) ", "NA"],
            "x": pa.array([1.5, 6], pa.float32()),
        }
    )
    parquet.write_table(rows, tmp_path / "new.parquet")
    keep = ",".join(rows.column_names)
    assert command("predict", "model.schuss", "new.parquet", "--keep", keep, "--proba", "-o", "out.parquet")[0] == 0
    output = parquet.read_table(tmp_path / "out.parquet")
    assert output.select(rows.column_names).equals(rows)
    assert output["y"].to_pylist() == model.predict(rows).tolist() == [1, 2]
    np.testing.assert_array_equal(output["p(2)"], model.predict_proba(rows)[:, 1])


def test_parquet_keeps_the_exact_text_of_a_csv(command, model, tmp_path):
    (tmp_path / "new.csv").write_text("id,x\n007,1.50\n=1+1,4\nNA,2\n")
    assert command("predict", "model.schuss", "new.csv", "--keep", "id,x", "-o", "out.parquet").returncode == 0
    output = parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert (output["id"], output["x"]) == (["007", "=1+1", "NA"], ["1.50", "4", "2"])


@pytest.mark.parametrize("name", ["out.xlsx", "out.parquet.gz"])
def test_unsupported_output_format_is_refused(command, model, tmp_path, name):
    (tmp_path / "new.csv").write_text("x\n1\n")
    status, _, error = command("predict", "model.schuss", "new.csv", "-o", name)
    assert (status, "is not supported" in error, (tmp_path / name).exists()) == (2, True, False)
