"""The schema of saved fits: errors that name the invalid field, and the migration of format 1."""

import re

import numpy as np
import pytest

import schuss
from schuss import archive
from schuss.solvers.convergence import StopReason
from schuss.solvers.newton.state import ReplayState, SubsampledNewtonState
from schuss.solvers.sdca.proximal_sdca import ProximalSDCAState
from schuss.solvers.sdca.sdca import SDCAState
from schuss.training.serialization.fit_record import fit_from_dict, fit_to_dict
from schuss.training.serialization.state_record import state_from_dict
from tests.golden.cases import DIRECTORY

MISSING = object()


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 4))
    return schuss.train(X, X.sum(axis=1), optimizer="adam", epochs=2).fit


def replace_value(mapping, keys, value):
    """Set or, for `MISSING`, delete the entry of nested dictionaries at the path ``keys``."""
    *parents, last = keys
    for key in parents:
        mapping = mapping[key]
    if value is MISSING:
        del mapping[last]
    else:
        mapping[last] = value


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("scale", np.ones(3), "`scale` has shape (3,), expected (4,)."),
        ("frozen", np.zeros(4), "`frozen` has dtype float64, expected bool."),
        ("coef", np.zeros(4), "`coef` has shape (4,), expected 2 dimensions."),
        ("coef", np.full((1, 4), np.nan), "`coef` holds NaN or infinity."),
        ("intercept", MISSING, "`intercept` is missing."),
        ("first_order.moments", np.zeros((2, 1, 4)), "`first_order.moments` has shape (2, 1, 4), expected (2, 1, 5)."),
    ],
)
def test_invalid_array_is_named(fit, name, value, expected):
    record, arrays = fit_to_dict(fit)
    replace_value(arrays, [name], value)
    with pytest.raises(schuss.ModelFileError, match=re.escape(f"Invalid model file: {expected}")):
        fit_from_dict(record, arrays)


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("rows", 0, "`fit.rows` is invalid: expected int >= 1."),
        ("labels.unit", float("nan"), "`fit.labels.unit` is invalid: expected float"),
        ("method.seed", MISSING, "`fit.method.seed` is missing."),
        ("link", "log", "`fit.link` is 'log', expected 'identity'."),
        ("state.epoch", "2", "`state.epoch` is invalid: expected int, got str."),
        ("state.solver_state", {"type": "other", "fields": {}}, "`state.solver_state.type` is 'other', expected one"),
    ],
)
def test_invalid_field_is_named(fit, path, value, expected):
    record, arrays = fit_to_dict(fit)
    replace_value(record, path.split("."), value)
    with pytest.raises(schuss.ModelFileError, match=re.escape(f"Invalid model file: {expected}")):
        fit_from_dict(record, arrays)


@pytest.mark.parametrize(
    ("name", "stop_code"),
    [
        ("exact_newton", StopReason.CONVERGED),
        ("adam", StopReason.MAX_EPOCHS),
        ("early_stopping", StopReason.EARLY_STOPPING),
    ],
)
def test_format_1_stop_reason_gets_its_code(name, stop_code):
    path = DIRECTORY / "models" / f"{name}.schuss"
    old_state = archive.read_archive(path, "model")[0]["fit"]["state"]
    state = schuss.load(path).fit.state
    assert state.stop_code is stop_code
    assert state.stop_reason == old_state["stop_reason"]
    assert state.is_stopped_by_user == old_state["by_choice"]


def test_user_schedule_stays_missing_after_saving_twice(tmp_path):
    path = tmp_path / "model.schuss"
    schuss.train([[1], [2], [4]], [3, 5, 9], learning_rate=lambda step: 0.01, epochs=2).save(path)
    schuss.load(path).save(path)
    assert schuss.load(path).fit.config.missing_options == (("learning_rate", "<lambda>"),)


@pytest.mark.parametrize(
    ("name", "state_type"),
    [
        ("exact_newton", ReplayState),
        ("newton", SubsampledNewtonState),
        ("dual", SDCAState),
        ("primal_dual", ProximalSDCAState),
    ],
)
def test_format_1_checkpoint_gets_its_solver_state(name, state_type):
    record, arrays = archive.read_archive(DIRECTORY / "checkpoints" / f"{name}.schuss", "checkpoint")
    state = state_from_dict(record["state"], arrays, arrays["params"].shape)
    assert isinstance(state.solver_state, state_type)
