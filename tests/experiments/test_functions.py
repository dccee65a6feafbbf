"""The experiments on a function of `schuss.minimize`, against the same problem as a linear model."""

import numpy as np
import pytest

import schuss

RNG = np.random.default_rng(0)
X = RNG.normal(size=40)
Y = 2 * X + 1 + RNG.normal(size=40)
THETA0 = {"w": 0.0, "b": 0.0}
LINEAR_OPTIONS = {"standardize": False, "alpha": 0}


def compute_loss(theta, x, y):
    return np.mean((theta["w"] * x + theta["b"] - y) ** 2)


def compute_gradient(theta, x, y):
    error = theta["w"] * x + theta["b"] - y
    return {"w": 2 * np.mean(error * x), "b": 2 * np.mean(error)}


def test_comparison_matches_linear_model():
    options = {"optimizer": ["gd", "sgd", "adam"], "learning_rate": [0.05, 40], "batch_size": 8, "epochs": 9}
    options |= {"shuffle": False, "validation": 0.25}
    result = schuss.compare(compute_gradient, THETA0, data=(X, Y), loss=compute_loss, **options)
    expected = schuss.compare(X[:, None], Y, **options, **LINEAR_OPTIONS)
    assert [run.diverged for run in result.runs] == [False, True, False, True, False, False]
    for name in ("loss", "tail_loss", "validation_loss", "gradient_norm"):
        assert result.table[name] == pytest.approx(expected.table[name]), name
    for run, expected_run in zip(result.runs[::2], expected.runs[::2], strict=True):
        assert run.path == pytest.approx(expected_run.path)
    assert result.plot("path").axes[0].get_xlabel() == "theta['w']"


def test_comparison_without_loss_or_data_plots_gradient_norm(tmp_path):
    result = schuss.compare(lambda x: 2 * (x - 3), np.zeros(4), learning_rate=0.25, epochs=3)
    assert result.table["optimizer"].tolist() == ["gd", "momentum", "adam"]
    assert result.runs[0].history["gradient_norm"].tolist() == [12, 6, 3, 1.5]
    assert [ax.get_ylabel() for ax in result.plot().axes] == ["norm of the full gradient"]
    with pytest.raises(schuss.OptionError, match="pass it as `loss`"):
        result.plot("loss")


def test_negative_losses_are_within_axis_limits():
    result = schuss.compare(lambda x: 2 * (x - 3), np.zeros(2), loss=lambda x: x @ (x - 6), optimizer="gd")
    loss_axes, _, path_axes = result.plot().axes
    bottom, top = loss_axes.get_ylim()
    assert bottom < -18 < 0 < top
    assert path_axes.get_xlim()[1] > 3


@pytest.mark.parametrize(
    ("options", "message"),
    [({"alpha": [0, 1]}, "on a function has no option 'alpha'"), ({"optimizer": ["auto", "gd"]}, "not 'auto'")],
)
def test_options_of_models_are_refused(options, message):
    with pytest.raises(schuss.OptionError, match=message):
        schuss.compare(compute_gradient, THETA0, (X, Y), **options)


def test_variance_matches_linear_model():
    options = {"batch_sizes": [1, 8, "all"], "samples": 50}
    result = schuss.gradient_variance(compute_gradient, THETA0, (X, Y), **options)
    expected = schuss.gradient_variance(X[:, None], Y, **options, **LINEAR_OPTIONS)
    for name, column in expected.table.items():
        assert result.table[name] == pytest.approx(column), name


def test_expected_variance_of_many_rows_is_estimated(monkeypatch):
    monkeypatch.setattr("schuss.experiments.gradient_samplers.MAX_ROW_GRADIENTS", 2000)
    rows = RNG.normal(size=20_000)
    result = schuss.gradient_variance(lambda theta, batch: batch.mean(), 0.0, rows, batch_sizes=1, samples=2)
    assert result.table["expected"][0] == pytest.approx(rows.var(), rel=0.1)
    assert "estimated from the gradients of 2,000 random rows" in str(result)


@pytest.mark.parametrize("options", [{"learning_rate": 0.1}, {"optimizer": "gd", "learning_rate": "backtracking"}])
def test_trace_matches_linear_model(options):
    result = schuss.trace(compute_gradient, THETA0, (X, Y), compute_loss, epochs=9, limit=5, **options)
    expected = schuss.trace(X[:, None], Y, epochs=9, limit=5, **options).table
    assert result.table["theta['w']"] == pytest.approx(expected["w"])
    assert result.table["gradient_theta['b']"] == pytest.approx(expected["gradient_b"])
    assert result.table["loss"] == pytest.approx(expected["loss"])
    assert result.notes == ["The run was truncated after 5 updates."]
