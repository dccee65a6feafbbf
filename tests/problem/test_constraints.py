"""The options ``unpenalized`` and ``monotonic`` of a linear model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

import schuss

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4)) + 0.7 * RNG.normal(size=(300, 1))
Y = X @ [1.0, -0.3, 0.5, 0.0] + RNG.normal(size=len(X))
TOWNS = RNG.choice(["north", "south", "west"], len(X))
TABLE = pd.DataFrame(X, columns=["a", "b", "c", "d"]).assign(y=Y)
DIRECTIONS = {"a": "increasing", "b": "increasing", "c": "decreasing"}


def solve_bounded_least_squares():
    bounds = [0, 0, -np.inf, -np.inf, -np.inf], [np.inf, np.inf, 0, np.inf, np.inf]
    return lsq_linear(np.c_[X, np.ones(len(X))], Y, bounds, method="bvls").x[:-1]


def test_monotonic_matches_bounded_least_squares_from_the_command_line(command, tmp_path):
    TABLE.to_csv(tmp_path / "rows.csv", index=False)
    directions = "a=increasing,b=increasing,c=decreasing"
    result = command("train", "rows.csv", "-t", "y", "--monotonic", directions, "-o", "m.schuss")
    assert result.returncode == 0
    coef = schuss.load(tmp_path / "m.schuss").coef
    assert coef[1] == coef[2] == 0
    assert_allclose(coef, solve_bounded_least_squares(), atol=1e-10)


def test_update_with_bounds_equals_a_refit(tmp_path):
    schuss.train(TABLE[:100], "y", monotonic=DIRECTIONS).save(tmp_path / "model")
    model = schuss.load(tmp_path / "model").update(TABLE[100:110]).update(TABLE[110:], monotonic=DIRECTIONS)
    assert_allclose(model.coef, solve_bounded_least_squares(), atol=1e-6)
    with pytest.raises(schuss.OptionError, match="trained with `monotonic`"):
        model.update(TABLE, monotonic={"a": "decreasing"})
    with pytest.raises(schuss.OptionError, match="an update by SGD"):
        model.update(TABLE, epochs=3)


def test_unpenalized_columns_match_the_normal_equations():
    table = TABLE.assign(town=TOWNS, y=Y + (TOWNS == "west"))
    model = schuss.train(table, "y", alpha=2.0, standardize=False, unpenalized=["b", "town"])
    design = np.c_[X, pd.get_dummies(TOWNS).to_numpy(float)]
    hessian = 2 * design.T @ design / len(X) + np.diag([2.0, 0, 2, 2, 0, 0, 0])
    expected = np.linalg.solve(hessian, 2 * design.T @ table["y"] / len(X))
    assert model.converged
    assert_allclose(model.predict(table), design @ expected, atol=1e-8)
    assert model.coef[4:].sum() == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_alpha_search_keeps_the_constraints(l1_ratio):
    options = {"l1_ratio": l1_ratio, "unpenalized": [3], "monotonic": {"x1": "increasing"}}
    model = schuss.train(X, Y, alpha="cv", tol=1e-9, **options)
    assert model.coef[1] == 0
    assert model.path["nonzeros"][0] >= 1
    assert X[:, 3] @ (Y - model.predict(X)) == pytest.approx(0, abs=1e-6)
    assert_allclose(model.coef, schuss.train(X, Y, alpha=model.alpha, tol=1e-9, **options).coef, atol=1e-8)


def test_checkpoint_resumes_only_with_the_same_constraints(tmp_path):
    table = TABLE.assign(y=Y > 0)
    options = {"monotonic": DIRECTIONS, "unpenalized": "d", "checkpoint": tmp_path / "run"}

    def interrupt(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        schuss.train(table, "y", callback=interrupt, **options)
    expected = schuss.train(table, "y", **options | {"checkpoint": None})
    assert_allclose(schuss.train(table, "y", **options).coef, expected.coef, atol=1e-12)
    with pytest.raises(schuss.OptionError, match="`monotonic` was"):
        schuss.train(table, "y", **options | {"monotonic": {"a": "increasing"}})


def test_unpenalized_level_without_a_finite_estimate_is_named():
    table = TABLE.assign(town=TOWNS, y=(Y > 0) & (TOWNS != "west"))
    assert schuss.train(table, "y", unpenalized="a").converged
    with pytest.warns(schuss.ConvergenceWarning, match="'town=west'.*out of `unpenalized`"):
        schuss.train(table, "y", unpenalized="town")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("y", {"unpenalized": ["twon"]}, "`unpenalized` names 'twon'.*'town'"),
        ("y", {"monotonic": {"y": "increasing"}}, "not one of the columns that the model uses"),
        ("y", {"monotonic": {"town": "increasing"}}, "no order"),
        ("town", {"monotonic": {"a": "increasing"}}, "3 classes"),
        ("y", {"monotonic": {"a": "increasing"}, "optimizer": "sgd"}, "needs the automatic solver"),
    ],
)
def test_invalid_constraint_is_refused(target, options, message):
    with pytest.raises(schuss.OptionError, match=message):
        schuss.train(TABLE.assign(town=TOWNS), target, **options)


def test_array_column_out_of_range_is_refused():
    with pytest.raises(schuss.OptionError, match="'x0' to 'x3'"):
        schuss.train(X, Y, unpenalized=[4])
