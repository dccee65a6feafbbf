"""`trace`, against a worked example and against the models that `train` returns."""

import csv

import numpy as np
import pytest
from scipy.special import expit, softmax

import schuss

RNG = np.random.default_rng(0)
X = RNG.normal(size=(11, 2)) * [1, 3] + [0, 2]
Y = X @ [1, -0.5] + RNG.normal(size=11)


def stack_parameters(table, prefix=""):
    return np.column_stack([column for name, column in table.items() if name.startswith((f"{prefix}w", f"{prefix}b"))])


def test_command_prints_worked_example(command):
    result = command("trace", "-", "--target", "y", "--learning-rate", "0.1", "--epochs", "2", stdin="x,y\n1,2\n2,3\n")
    header, *lines = (line.split() for line in result.stdout.splitlines()[2:7])
    column_indices = [
        header.index(name) for name in ("step", "prediction", "error", "gradient_w", "gradient_b", "w", "b")
    ]
    assert [" ".join(line[index] for index in column_indices) for line in lines] == [
        "1 0 2 -4 -4 0.4 0.4",
        "2 1.2 1.8 -7.2 -3.6 1.12 0.76",
        "3 1.88 0.12 -0.24 -0.24 1.144 0.784",
        "4 3.072 -0.072 0.288 0.144 1.1152 0.7696",
    ]
    assert float(lines[3][-1]) > float(lines[2][-1])


@pytest.mark.parametrize("optimizer", ["gd", "sgd", "momentum", "adam", "svrg"])
def test_final_parameters_match_train(optimizer):
    options = {"optimizer": optimizer, "batch_size": 4, "shuffle": True, "epochs": 3, "alpha": 0.1}
    options |= {"standardize": False, "learning_rate": schuss.CosineDecay(0.02)}
    table = schuss.trace(X, Y, **options).table
    model = schuss.train(X, Y, **options)
    assert stack_parameters(table)[-1] == pytest.approx([*model.coef, model.intercept])
    assert table["loss"][-1] == pytest.approx(model.objective)
    assert sorted(np.concatenate(table["rows"][table["epoch"] == 2])) == list(range(1, 12))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "standardize": True, "alpha": 0.2, "weight": RNG.random(11) + 0.5, "shuffle": True},
        {"learning_rate": schuss.InverseDecay(0.02, gamma=1), "fit_intercept": False},
        {"optimizer": "gd", "learning_rate": "backtracking"},
    ],
)
def test_each_step_is_learning_rate_times_gradient(options):
    table = schuss.trace(X, Y, epochs=2, **options).table
    steps = np.diff(stack_parameters(table), axis=0, prepend=0)
    assert steps == pytest.approx(-table["learning_rate"][:, None] * stack_parameters(table, "gradient_"))


def test_classifier_predictions_are_probabilities():
    rows = np.c_[X, np.ones(11)]
    table = schuss.trace(X, Y > -1, learning_rate=0.1).table
    predicted = expit((stack_parameters(table)[:-1] * rows[1:]).sum(axis=1))
    assert table["error"][1:] == pytest.approx((Y > -1)[1:] - predicted)
    labels = np.arange(11) % 3
    table = schuss.trace(X, labels, loss="log_loss", learning_rate=0.1).table
    assert table["prediction"][5] == pytest.approx(
        softmax(stack_parameters(table)[4].reshape(3, 3) @ rows[5])[labels[5]]
    )


def test_long_output_is_truncated_with_note(houses, tmp_path):
    result = schuss.trace(houses, "price", standardize=True, epochs=10**6, limit=100)
    text = repr(result)
    assert len(text.splitlines()) < 50
    assert "truncated after 100 updates" in text
    assert "first 40 of 100 rows" in text
    result.save(tmp_path / "trace.csv")
    with open(tmp_path / "trace.csv", newline="") as file:
        assert [float(row["w[area]"]) for row in csv.DictReader(file)] == result.table["w[area]"].tolist()


def test_diverged_run_is_reported(houses):
    result = schuss.trace(houses, "price", learning_rate=0.1)
    assert "diverged" in repr(result)
    assert result.table["error"][0] == 330100
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("options", [{"optimizer": "auto"}, {"validation": 0.2}, {"limit": 0}, {"epoch": 2}])
def test_invalid_options_raise(options):
    with pytest.raises(schuss.OptionError):
        schuss.trace(X, Y, **options)
