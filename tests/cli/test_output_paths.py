"""A command never writes over, or among, the files that its inputs expand to."""

import shutil

import pytest


@pytest.fixture
def data_directory(tmp_path, houses):
    (tmp_path / "data").mkdir()
    shutil.copy(houses, tmp_path / "data" / "a.csv")
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        ("data/*.csv", "data/a.csv", "destroy"),
        ("**/*.csv", "data/a.csv", "destroy"),
        ("data", "data/a.csv", "destroy"),
        ("data", "data/m.schuss", "input directory"),
    ],
)
def test_output_among_inputs_is_rejected(command, data_directory, houses, source, output, cause):
    status, _, error = command("train", source, "-t", "price", "-o", output)
    assert (status, cause in error) == (2, True)
    assert {path.name: path.read_bytes() for path in data_directory.iterdir()} == {"a.csv": houses.read_bytes()}


@pytest.mark.parametrize(("source", "output"), [("data/*.csv", "data/m.schuss"), ("data", "data.schuss")])
def test_output_beside_inputs_is_written(command, data_directory, tmp_path, source, output):
    assert command("train", source, "-t", "price", "-o", output).returncode == 0
    assert (tmp_path / output).is_file()
