"""`compare`, against NumPy loops, least squares, and the same runs made one at a time."""

import csv
from unittest import mock

import numpy as np
import pytest
from scipy import sparse

import schuss
from schuss.features.datasets import open_training_data

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3)) * [1, 2, 0.5] + [0, 1, -1]
Y = X @ [1, -1, 2] + 3 + RNG.normal(0, 0.3, 60)
UNSTANDARDIZED = {"standardize": False, "alpha": 0}


def test_histories_match_numpy_loop():
    result = schuss.compare(
        X, Y, batch_size=[1, 16, "all"], learning_rate=0.01, epochs=5, shuffle=False, **UNSTANDARDIZED
    )
    A = np.c_[X, np.ones(60)]
    optimum = np.linalg.lstsq(A, Y)[0]
    minimum = np.mean((A @ optimum - Y) ** 2)
    assert result.minimum == pytest.approx(minimum)
    for run, batch_size in zip(result.runs, (1, 16, 60), strict=True):
        thetas = [theta := np.zeros(4)]
        for _ in range(5):
            for start in range(0, 60, batch_size):
                rows = A[start : start + batch_size]
                targets = Y[start : start + batch_size]
                theta = theta - 0.01 * 2 * rows.T @ (rows @ theta - targets) / len(rows)
            thetas.append(theta)
        errors = np.array(thetas) @ A.T - Y
        assert run.history["loss"] == pytest.approx(np.mean(errors**2, axis=1))
        assert run.history["excess"] == pytest.approx(np.mean(errors**2, axis=1) / minimum - 1)
        assert run.history["gradient_norm"] == pytest.approx(np.linalg.norm(errors @ A / 30, axis=1))
        assert run.history["distance"] == pytest.approx(np.linalg.norm(thetas - optimum, axis=1))
    assert result.table["updates"].tolist() == [300, 20, 5]
    assert result.table["rows_read"].tolist() == [300] * 3
    assert result.table["loss"].tolist() == [run.history["loss"][-1] for run in result.runs]


@pytest.mark.parametrize(
    ("data", "target", "options"),
    [
        (X, Y, {"optimizer": "adam", "learning_rate": schuss.CosineDecay(0.05), "weight": RNG.random(60) + 0.1}),
        (X, Y, {"optimizer": "sgd", "alpha": 0.1, "l1_ratio": 0.5, "initial": "random", "offset": X[:, 0]}),
        (X, Y, {"optimizer": "sgd", "average": True}),
        (X, Y, {"optimizer": "gd", "learning_rate": "backtracking"}),
        (X, Y, {"optimizer": "svrg"}),
        (X, Y, {"optimizer": "sgd", "tol": 0.01, "epochs": 200}),
        (X, Y, {"optimizer": "sgd", "learning_rate": 0.3, "validation": 0.25, "patience": 2, "epochs": 50}),
        (X, Y, {"optimizer": "sgd", "validation": (X[:9], Y[:9])}),
        (X, np.digitize(Y, [-1, 1]), {"optimizer": "sgd", "loss": "log_loss"}),
        (sparse.csr_array(X * (X > 0)), Y > 0, {"optimizer": "sgd"}),
    ],
)
def test_run_matches_train(data, target, options):
    options = {"epochs": 6, "batch_size": 8} | options
    result = schuss.compare(data, target, **options)
    model = schuss.train(data, target, monitor="full", **options)
    for name in model.history.keys() - {"seconds"}:
        assert result.runs[0].history[name][1:] == pytest.approx(model.history[name], rel=1e-9, nan_ok=True), name
    assert result.table["loss"][0] == pytest.approx(model.objective)
    assert result.table["stop_reason"][0] == model.stop_reason


def test_inapplicable_options_add_no_runs():
    result = schuss.compare(
        X, Y, optimizer=["gd", "sgd", "auto"], batch_size=[1, 10], learning_rate=[0.01, "backtracking"], epochs=9
    )
    assert list(zip(*(result.table[name] for name in ("optimizer", "batch_size", "learning_rate")), strict=True)) == [
        ("gd", "all", 0.01),
        ("gd", "all", "backtracking"),
        ("sgd", 1, 0.01),
        ("sgd", 10, 0.01),
        ("auto", "auto", "auto"),
    ]
    assert [run.history["loss"][0] for run in result.runs] == pytest.approx([1] * 5)
    assert result.table["loss"][-1] == pytest.approx(result.minimum)


def test_objects_with_same_name_are_separate_runs():
    rates = [lambda step: 0.01, lambda step: 0.001]
    result = schuss.compare(X, Y, optimizer=[schuss.Adam(), schuss.Adam(beta1=0.5)], learning_rate=rates, epochs=2)
    assert len({run.label for run in result.runs}) == len(set(result.table["loss"])) == 4
    assert result.table["optimizer"][-1] == "adam:beta1=0.5"


def test_each_objective_has_its_own_optimum():
    result = schuss.compare(X, Y, optimizer="gd", loss=["mse", "squared_error"], alpha=[0.0, 1.0], epochs=[300])
    assert result.minimum is None
    assert result.table["loss_name"].tolist() == ["mse", "mse", "squared_error", "squared_error"]
    assert [run.history["distance"][-1] for run in result.runs] == pytest.approx([0] * 4, abs=1e-6)
    assert len(set(result.table["loss"].round(6))) == 4


def test_data_is_read_once(houses, monkeypatch):
    spy = mock.Mock(wraps=open_training_data)
    monkeypatch.setattr("schuss.experiments.compare.open_training_data", spy)
    assert len(schuss.compare(houses, "price", standardize=[True, False], seed=range(2), epochs=1).runs) == 4
    assert spy.call_count == 1


def test_diverged_run_is_reported_and_does_not_set_axis_limits():
    result = schuss.compare(X, Y, learning_rate=[30.0, 0.01], batch_size="all", epochs=40)
    assert result.table["stop_reason"][0].startswith("diverged in epoch")
    assert result.table["loss"][0] == np.inf
    assert result.table["epochs"][1] == 40
    figure = result.plot("loss")
    assert figure.axes[0].get_ylim()[1] < 2
    assert figure.legends[0].get_texts()[0].get_text() == "sgd, rate 30.0 (diverged)"


def test_separable_classes_have_no_distance_to_plot():
    result = schuss.compare([[-2], [-1], [1], [2]], ["a", "a", "b", "b"], alpha=0, epochs=5)
    assert result.minimum is None
    assert len(result.plot().axes) == 3
    with pytest.raises(schuss.OptionError, match="no optimum"):
        result.plot("distance")


def test_path_has_every_update_in_user_units():
    options = {"learning_rate": 0.05, "batch_size": 7, "epochs": 3}
    path = schuss.compare(X[:, 1:2], Y, optimizer="sgd", **options).runs[0].path
    model = schuss.train(X[:, 1:2], Y, **options)
    assert len(path) == 1 + 3 * 9
    assert path[0] == pytest.approx([0, Y.mean()])
    assert path[-1] == pytest.approx([model.coef[0], model.intercept])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": []}, "empty list"),
        ({"batch_size": [1, 0]}, "`batch_size` must be"),
        ({"optimizer": ["sgd", "adma"]}, "Did you mean 'adam'"),
        ({"loss": ["mse", "hinge"]}, "all for classification or all for regression"),
        ({"checkpoint": "x"}, "does not support"),
        ({"patience": [None, 2]}, "`patience` needs `validation`"),
        ({"seed": range(100), "epochs": range(1, 100)}, "at most 1,000"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(schuss.OptionError, match=message):
        schuss.compare(X, Y, **options)


def test_command_accepts_lists_and_schedules(command, houses, tmp_path):
    flags = "--target price --optimizer gd,sgd --batch-size 1,all --epochs 3 -o runs.csv"
    result = command("compare", houses, *flags.split(), "--learning-rate", "0.01,inverse:0.01,gamma=0.5")
    with open(tmp_path / "runs.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["learning_rate"] for row in rows] == ["0.01", "inverse:0.01,gamma=0.5"] * 3
    model = schuss.train(houses, "price", learning_rate=schuss.InverseDecay(0.01, gamma=0.5), batch_size=1, epochs=3)
    assert float(rows[3]["loss"]) == pytest.approx(model.objective)
    assert f"{model.objective:.6g}" in result.stdout


@pytest.mark.parametrize("flags", ["-o out.pdf", "-o houses.csv", "--show los", "--against time"])
def test_command_checks_outputs_before_running(command, flags, tmp_path):
    (tmp_path / "houses.csv").write_text("original")
    result = command("compare", "houses.csv", "--target", "price", *flags.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert (tmp_path / "houses.csv").read_text() == "original"


def test_house_prices_match_reference_losses(shared_data):
    options = {"features": ["LotArea", "OverallQual", "YearBuilt"], "learning_rate": 1e-3, "batch_size": 64}
    result = schuss.compare(shared_data / "house_prices" / "train.csv", "SalePrice", epochs=500, **options)
    assert result.minimum == pytest.approx(0.3322989062, abs=1e-9)
    assert result.table["loss"][0] == pytest.approx(0.3879198930, abs=1e-9)
    assert result.table["loss"][1:] == pytest.approx([0.3322989062] * 2, rel=0.01)
