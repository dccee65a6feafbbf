"""The commands, driven as a user would drive them."""

import argparse
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import schuss
from schuss.cli import COMMANDS
from schuss.cli.options import add_options, attach_values, format_flag, parse_options
from schuss.options import OPTIONS

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")

SCHUSS = [sys.executable, "-m", "schuss"]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


@pytest.fixture
def directory(tmp_path, houses):
    """The commands' working directory, with h.csv and a model of its prices, m.schuss."""
    shutil.copy(houses, tmp_path / "h.csv")
    schuss.train(houses, "price").save(tmp_path / "m.schuss")
    return tmp_path


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def parse_flags(line, grid_options=()):
    parser = argparse.ArgumentParser()
    parser.add_argument("data", nargs="*")
    add_options(parser)
    return parse_options(parser.parse_args(list(attach_values(line.split()))), grid_options)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--batch-size 8 --alpha 1e-3 --tol none", {"batch_size": 8, "alpha": 0.001, "tol": None}),
        ("--batch-size all --alpha cv --memory 5MB", {"batch_size": "all", "alpha": "cv", "memory": "5MB"}),
        ("--no-shuffle --header data.csv", {"shuffle": False, "header": True}),
        ("--standardize false --header=no --average", {"standardize": False, "header": False, "average": True}),
        ("--average 10 --validation 0.2", {"average": 10, "validation": 0.2}),
        ("--weight 3 --validation v.csv", {"weight": "3", "validation": "v.csv"}),
        ('--features 1,"a,b" --features c', {"features": ["1", "a,b", "c"]}),
        (
            "--missing -200,-999 --decimal , --separator \\t",
            {"missing": ["-200", "-999"], "decimal": ",", "separator": "\t"},
        ),
        ("--class-weight >=50K=3,low=0.5", {"class_weight": {">=50K": 3, "low": 0.5}}),
    ],
)
def test_flags_become_options(line, expected):
    assert parse_flags(line) == expected


def test_commas_within_schedule_do_not_split_grid():
    line = "--learning-rate 0.1,inverse:0.5,gamma=0.01,auto --standardize yes,no --batch-size 4"
    assert parse_flags(line, grid_options=OPTIONS) == {
        "learning_rate": [0.1, schuss.InverseDecay(0.5, gamma=0.01), "auto"],
        "standardize": [True, False],
        "batch_size": 4,
    }


def test_help_lists_every_command_and_option(command):
    for name in COMMANDS:
        assert f"\n  {name} " in command("--help").stdout
        assert command(name, "--help").stdout.startswith(f"usage: schuss {name}")
    text = command("train", "--help").stdout
    assert [name for name in OPTIONS if f"{format_flag(name)} " not in text] == ["callback"]


def test_train_show_and_evaluate_agree_with_least_squares(command, directory):
    table = pd.read_csv("h.csv")
    design = np.c_[np.ones(500), table[["area", "built"]]]
    exact, (residual_sum_of_squares,), *_ = np.linalg.lstsq(design, table.price)
    trained = command("train", "h.csv", "--target", "price", "--features", "area,built", "-o", "n.schuss", "--json")
    summary = json.loads(trained.stdout)
    assert (trained.returncode, summary["rows"], summary["loss"], summary["converged"]) == (0, 500, "mse", True)
    assert summary["coefficients"] == pytest.approx({"area": exact[1], "built": exact[2]})
    assert summary["intercept"] == pytest.approx(exact[0])
    assert json.loads(command("show", "n.schuss", "--json").stdout) == summary
    assert all(f" {value:.6g}" in command("show", "n.schuss").stdout for value in exact)
    metrics = json.loads(command("evaluate", "n.schuss", "h.csv", "--json").stdout)
    assert metrics["rmse"] == pytest.approx(np.sqrt(residual_sum_of_squares / 500))
    assert summary["explained"] == pytest.approx(metrics["r2"])
    assert f"{metrics['r2']:.6g}" in command("evaluate", "n.schuss", "h.csv").stdout


def test_house_prices_end_to_end(command, shared_data):
    data = shared_data / "house_prices"
    features = "LotArea,OverallQual,YearBuilt"
    trained = command("train", data / "train.csv", "--target", "SalePrice", "--features", features, "-o", "h.schuss")
    assert all(digits in trained.stdout for digits in ("1.49385", "40437.9", "308.603", "-689772"))
    assert command("predict", "h.schuss", data / "test.csv", "--keep", "Id", "-o", "p.csv").returncode == 0
    rows = pd.read_csv(data / "test.csv")
    written = pd.read_csv("p.csv")
    expected = rows[features.split(",")] @ [1.49385142, 40437.9101, 308.602768] - 689771.639
    pd.testing.assert_frame_equal(written, pd.DataFrame({"Id": rows.Id, "SalePrice": expected}), atol=0.01, rtol=0)


def test_predict_writes_passthrough_columns_label_and_probabilities(command, directory):
    model = schuss.train("h.csv", "garage")
    model.save("g.schuss")
    written = pd.read_csv(io.StringIO(command("predict", "g.schuss", "h.csv", "--keep", "garage,id", "--proba").stdout))
    assert list(written) == ["actual(garage)", "id", "garage", "p(no)", "p(yes)"]
    assert written.id.tolist() == list(range(1, 501))
    assert written.garage.tolist() == model.predict("h.csv").tolist()
    np.testing.assert_allclose(written[["p(no)", "p(yes)"]], model.predict_proba("h.csv"), rtol=1e-12)


def test_invalid_last_row_preserves_existing_output(command, directory):
    (directory / "p.csv").write_text("earlier")
    (directory / "late.csv").write_text((directory / "h.csv").read_text() + "501,large,1,1,1990,Harbour,no,1\n")
    before = read_files(directory)
    assert "line 502" in command("predict", "m.schuss", "late.csv", "-o", "p.csv").stderr
    assert read_files(directory) == before


def test_standard_input_is_read_like_file(command, directory):
    text = (directory / "h.csv").read_text()
    for arguments in (["train", "--target", "price"], ["predict", "m.schuss"], ["evaluate", "m.schuss"]):
        assert command(*arguments, "-", stdin=text)[:2] == (0, command(*arguments, "h.csv").stdout)


def test_update_overwrites_model_unless_given_output(command, directory):
    expected = schuss.load("m.schuss").update("h.csv").coef
    before = (directory / "m.schuss").read_bytes()
    assert command("train", "h.csv", "--update", "m.schuss", "-o", "n.schuss").returncode == 0
    assert (directory / "m.schuss").read_bytes() == before
    assert command("train", "h.csv", "--update", "m.schuss").returncode == 0
    for name in ("m.schuss", "n.schuss"):
        np.testing.assert_array_equal(schuss.load(name).coef, expected)


def test_class_weights_match_numeric_labels(command, directory):
    table = pd.read_csv("h.csv").assign(garage=lambda table: (table.garage == "yes") * 1)
    table.to_csv("n.csv", index=False)
    stdout = command("train", "n.csv", "--target", "garage", "--class-weight", "1=5", "--json").stdout
    assert json.loads(stdout)["intercept"] == schuss.train("n.csv", "garage", class_weight={1: 5}).intercept


def test_undefined_metric_is_null_in_json(command, directory):
    pd.read_csv("h.csv").assign(price=1).to_csv("flat.csv", index=False)
    assert json.loads(command("evaluate", "m.schuss", "flat.csv", "--json").stdout)["r2"] is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("trian h.csv", "Did you mean 'train'?"),
        ("train", "required: DATA"),
        ("train h.csv -o m.schuss", "target"),
        ("train h.csv --target prise -o m.schuss", "Did you mean 'price'?"),
        ("train h.csv --target price --bach-size 3", "Did you mean '--batch-size'?"),
        ("train h.csv --target price --epochs many", "--epochs must be a whole number"),
        ("train h.csv --target price --device gpu", "must be 'cpu' or 'cuda', not 'gpu'.\n"),
        ("train h.csv --target price --optimizer adan", "Did you mean 'adam'?"),
        ("train h.csv --target price --learning-rate 1e9 -o m.schuss", "diverged"),
        ("train h.csv --target price --class-weight 3", "spam=5"),
        ("train absent.csv --target price -o m.schuss", "absent.csv"),
        ("train h.csv --target price -o ./h.csv", "destroy"),
        ("train h.csv --target price -o absent/m.schuss", "no directory absent"),
        ("train h.csv --target price -o .", "not a directory"),
        ("train h.csv --target price -o -", "not standard output"),
        ("train h.csv --update m.schuss --loss huber", "huber"),
        ("predict m.schuss h.csv -o h.csv", "destroy"),
        ("predict m.schuss h.csv -o m.schuss", "destroy"),
        ("predict m.schuss h.csv -o p.xlsx", "is not supported"),
        ("predict m.schuss h.csv -o p.csv --keep di", "'di'"),
        ("predict m.schuss h.csv --proba", "no probabilities"),
        ("predict h.csv m.schuss", "h.csv is not a schuss model"),
        ("show absent.schuss", "absent.schuss: No such file"),
        ("show m.schuss extra", "'extra'"),
        ("export m.schuss -o m.schuss", "destroy"),
    ],
)
def test_user_error_prints_one_line_and_changes_no_file(command, directory, line, cause):
    before = read_files(directory)
    status, stdout, stderr = command(*line.split())
    assert (status != 0, stdout, stderr.count("\n")) == (True, "", 1)
    assert cause in stderr
    assert read_files(directory) == before


@pytest.mark.filterwarnings("default")
def test_warning_is_one_line(command, directory):
    status, stdout, stderr = command(
        "train", "h.csv", "-t", "price", "--optimizer=gd", "--epochs=1", "--tol=1e-9", "--json"
    )
    assert (status, json.loads(stdout)["converged"]) == (0, False)
    assert (stderr.startswith("warning: "), stderr.count("\n")) == (True, 1)


def test_control_characters_and_formulas_in_names_are_escaped(command, directory):
    table = pd.read_csv("h.csv").rename(columns={"area": "a\x1b[2Jrea", "garage": "=garage"})
    table.replace({"yes": "@\x07yes"}).to_csv("n.csv", index=False)
    results = [
        command("train", "n.csv", "--target", "=garage", "-o", "n.schuss"),
        command("show", "n.schuss", "--json"),
        command("predict", "n.schuss", "h.csv"),
    ]
    text = "".join(result.stdout + result.stderr for result in results)
    assert "a\\x1b[2Jrea" in results[0].stdout
    assert text.replace("\n", "").isprintable()
    assert set(command("predict", "n.schuss", "n.csv").stdout.split("\n")) == {"'=garage", "'@\x07yes", "no", ""}


def list_imported_modules(directory, *arguments):
    """Return the modules that a process imports."""
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], cwd=directory, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_commands_import_only_what_they_need(directory):
    assert "numpy" not in list_imported_modules(directory, "-m", "schuss", "train", "--help")
    heavy_modules = {"sklearn", "pandas", "matplotlib", "scipy.linalg"}  # the last only once the kernels are cached
    list_imported_modules(directory, "-m", "schuss", "train", "h.csv", "--target", "price")
    assert not heavy_modules & list_imported_modules(directory, "-m", "schuss", "train", "h.csv", "--target", "price")
    assert not (heavy_modules | {"numba"}) & list_imported_modules(
        directory, "-m", "schuss", "predict", "m.schuss", "h.csv", "--keep", "id"
    )
    assert not (heavy_modules | {"numba"}) & list_imported_modules(
        directory, "-m", "schuss", "evaluate", "m.schuss", "h.csv"
    )
    (directory / "numbers.csv").write_text("x,y\n1,2.5\n,3.5\n4,9\n")
    assert "pyarrow._compute" not in list_imported_modules(
        directory, "-m", "schuss", "train", "numbers.csv", "--target", "y"
    )


def test_process_exits_with_command_status(process):
    assert process("--version") == (0, f"schuss {schuss.__version__}\n", "")
    assert process("trian").returncode == 2


def test_broken_pipe_prints_no_error(directory):
    line = [*SCHUSS, "predict", "m.schuss", "h.csv"]
    with subprocess.Popen(line, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.stderr.read() == b""


@requires_posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_preserves_existing_model(directory, signal_number):
    before = read_files(directory)
    line = "train h.csv --target price --optimizer sgd --epochs 1000000000 --progress -o m.schuss"
    with subprocess.Popen([*SCHUSS, *line.split()], cwd=directory, stderr=subprocess.PIPE) as child:
        child.stderr.read(1)  # the progress bar shows that training has begun
        time.sleep(0.2)
        child.send_signal(signal_number)
        stderr = child.stderr.read()
    assert (child.returncode, b"Traceback" in stderr) == (128 + signal_number, False)
    assert read_files(directory) == before
