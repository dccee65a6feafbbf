"""Which solver ``optimizer="auto"`` starts with, on either side of each condition in docs/solver.md."""

import numpy as np
import pytest
from scipy import sparse
from textbook import generate_data

import schuss
from schuss.solvers import selection

EXACT = "exact Newton"
NEWTON = "stochastic Newton"
SDCA = "stochastic dual"
LBFGS = "L-BFGS"
ROW_SPACE = "row-space Newton"
COORDINATE_DESCENT = "coordinate descent"
PROXIMAL_SDCA = "stochastic primal-dual"

NARROW = {"row_count": 600, "feature_count": 12}
WIDE = {"row_count": 150, "feature_count": 420}
TEXT = {"row_count": 300, "feature_count": 1200, "density": 0.02}

SELECTIONS = [
    # loss, shape, options, solver name
    ("mse", NARROW, {}, EXACT),
    ("log_loss", NARROW, {}, EXACT),
    ("log_loss", NARROW | {"class_count": 3}, {}, EXACT),
    ("poisson", NARROW, {}, EXACT),
    ("huber", NARROW, {}, EXACT),
    ("squared_hinge", NARROW, {}, EXACT),
    ("log_loss", NARROW, {"l1_ratio": 1}, EXACT),
    ("log_loss", NARROW, {"initial": "zeros"}, EXACT),
    ("log_loss", NARROW | {"density": 0.2}, {}, EXACT),
    ("log_loss", NARROW, {"tol": None}, NEWTON),
    # At most 400 coefficients to a Hessian, the intercept included. A softmax couples its classes.
    ("log_loss", {"row_count": 150, "feature_count": 399}, {}, EXACT),
    ("log_loss", {"row_count": 150, "feature_count": 400}, {}, ROW_SPACE),
    ("log_loss", {"row_count": 600, "feature_count": 140, "class_count": 3}, {}, LBFGS),
    ("squared_hinge", {"row_count": 150, "feature_count": 140, "class_count": 3}, {}, EXACT),
    # More coefficients: coordinate descent under L1, and otherwise the least predicted cost.
    ("log_loss", WIDE, {"l1_ratio": 0.5}, COORDINATE_DESCENT),
    ("mse", WIDE, {"alpha": 0.01}, ROW_SPACE),
    ("poisson", WIDE, {}, ROW_SPACE),
    ("log_loss", WIDE, {"initial": "zeros", "alpha": 1e-3}, ROW_SPACE),
    ("log_loss", {"row_count": 900, "feature_count": 420}, {"alpha": 0.1}, LBFGS),
    ("log_loss", {"row_count": 4000, "feature_count": 420, "density": 0.02}, {}, LBFGS),
    ("log_loss", TEXT, {}, SDCA),
    ("log_loss", TEXT, {"initial": "zeros"}, SDCA),
    # Subsampled Newton: many rows for each coefficient, no duality gap, or a workspace beyond the memory budget.
    ("log_loss", {"row_count": 21_500, "feature_count": 42, "class_count": 10}, {}, NEWTON),
    ("log_loss", WIDE, {"unpenalized": [0]}, NEWTON),
    ("log_loss", WIDE, {"monotonic": {0: "increasing"}}, NEWTON),
    ("huber", WIDE, {"l1_ratio": 1}, NEWTON),
    ("log_loss", WIDE, {"l1_ratio": 1, "memory": "1MB"}, NEWTON),
    # Proximal-point SDCA: a non-smooth loss, over 5,000 values, some L2, and a cold start.
    ("hinge", NARROW, {}, PROXIMAL_SDCA),
    ("quantile", NARROW, {"alpha": 0.01}, PROXIMAL_SDCA),
    ("epsilon_insensitive", NARROW, {"alpha": 0.01}, PROXIMAL_SDCA),
    ("hinge", WIDE, {}, PROXIMAL_SDCA),
    ("hinge", {"row_count": 501, "feature_count": 9}, {}, PROXIMAL_SDCA),
    ("hinge", {"row_count": 500, "feature_count": 9}, {}, NEWTON),
    ("hinge", NARROW, {"l1_ratio": 0.9}, PROXIMAL_SDCA),
    ("hinge", NARROW, {"l1_ratio": 0.95}, NEWTON),
    ("hinge", NARROW, {"alpha": 0}, NEWTON),
    ("hinge", NARROW, {"initial": "zeros"}, NEWTON),
]


class SolverSelected(Exception):
    pass


@pytest.fixture
def select_solver(monkeypatch):
    """Return a function that trains only until the solver is chosen, and returns its name."""
    original_select_solver = selection.select_solver

    def interrupt_training(*arguments, **options):
        raise SolverSelected(original_select_solver(*arguments, **options).name)

    def get_solver_name(data, target, **options):
        with pytest.raises(SolverSelected) as selected:
            schuss.train(data, target, **options)
        return selected.value.args[0]

    monkeypatch.setattr(selection, "select_solver", interrupt_training)
    return get_solver_name


@pytest.mark.parametrize(("loss", "shape", "options", "expected"), SELECTIONS, ids=str)
def test_solver_for_rows_in_memory(select_solver, loss, shape, options, expected):
    X, y = generate_data("log_loss" if "hinge" in loss else loss, **shape)
    data = sparse.csr_array(X) if "density" in shape else X
    assert select_solver(data, y, loss=loss, **options) == expected


@pytest.mark.parametrize("loss", ["log_loss", "hinge"])
def test_streamed_rows_select_subsampled_newton(select_solver, tmp_path, loss):
    X, y = generate_data("log_loss", row_count=8000)
    path = tmp_path / "rows.csv"
    np.savetxt(path, np.column_stack([X, y]), "%g", ",", header="a,b,c,d,e,y", comments="")
    assert select_solver(path, "y", loss=loss, memory="1MB") == NEWTON
    assert select_solver(path, "y", loss=loss) != NEWTON
