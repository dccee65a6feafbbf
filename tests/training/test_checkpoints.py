"""An interrupted run resumes to a bitwise identical result, and only with the same data and options."""

import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from textbook import generate_data, stack_parameters

import schuss
from schuss.training import checkpoint

STREAMED = {"memory": "1MB"}


class Crash(Exception):
    pass


@pytest.fixture
def crash_after_each_save(monkeypatch):
    """Raise `Crash` after each save of an unfinished run."""
    save = checkpoint.Checkpoint.save_state

    def save_and_crash(self, state):
        save(self, state)
        if not state.is_stopped:
            raise Crash

    monkeypatch.setattr(checkpoint.Checkpoint, "save_state", save_and_crash)


def retry_until_finished(call):
    for crash_count in range(300):
        try:
            return call(), crash_count
        except Crash:
            pass
    raise AssertionError("The run makes no progress between crashes.")


def assert_same_run(resumed, uninterrupted):
    assert_array_equal(stack_parameters(resumed), stack_parameters(uninterrupted))
    assert (resumed.stop_reason, resumed.gap, resumed.alpha) == (
        uninterrupted.stop_reason,
        uninterrupted.gap,
        uninterrupted.alpha,
    )
    for name in uninterrupted.history.keys() - {"seconds"}:
        assert_array_equal(resumed.history[name], uninterrupted.history[name], name)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    X, y = generate_data("log_loss", row_count=8000)
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(path, index=False, float_format="%.4f")
    return path


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"row_count": 80_000}, {"tol": 1e-9}),
        ({"row_count": 3000, "feature_count": 1200, "density": 0.01}, {}),
        ({"row_count": 3000, "feature_count": 1200, "density": 0.01}, {"l1_ratio": 1, "alpha": 3e-4}),
        ({"row_count": 150, "feature_count": 1200, "density": 0.01}, {}),
        ({"row_count": 60, "feature_count": 1200}, {}),
        ({"row_count": 500, "class_count": 3}, {"loss": "log_loss", "alpha": "cv", "tol": 1e-9}),
        ({"row_count": 500}, {"loss": "hinge"}),
        ({"row_count": 2000}, {"loss": "hinge"}),
        ({}, {"optimizer": "adam", "average": 5, "epochs": 6}),
        ({}, {"optimizer": "sgd", "l1_ratio": 1, "learning_rate": schuss.CosineDecay(0.1), "epochs": 6}),
        ({}, {"optimizer": "svrg", "tol": 1e-4}),
        ({}, {"learning_rate": "backtracking", "epochs": 6}),
        ({}, {"optimizer": "adam", "learning_rate": 0.3, "validation": 0.3, "patience": 3}),
    ],
    ids=str,
)
def test_every_solver_resumes_from_every_epoch(tmp_path, crash_after_each_save, shape, options):
    X, y = generate_data("log_loss", **shape)
    X = sparse.csr_array(X) if "density" in shape else X
    resumed, crash_count = retry_until_finished(lambda: schuss.train(X, y, checkpoint=tmp_path / "run", **options))
    assert crash_count > 0
    assert_same_run(resumed, schuss.train(X, y, **options))


@pytest.mark.parametrize("optimizer", ["adam", "svrg"])
def test_streamed_run_resumes_within_epoch(tmp_path, crash_after_each_save, table, optimizer):
    options = {"optimizer": optimizer, "epochs": 2, **STREAMED}
    resumed, crash_count = retry_until_finished(
        lambda: schuss.train(table, "y", checkpoint=tmp_path / "run", **options)
    )
    assert crash_count > 6
    assert_same_run(resumed, schuss.train(table, "y", **options))


def test_update_resumes(tmp_path, crash_after_each_save):
    X, y = generate_data()
    model = schuss.train(X, y)
    uninterrupted = schuss.train(X, y).update(X, y, epochs=3)
    resumed, _ = retry_until_finished(lambda: model.update(X, y, epochs=3, checkpoint=tmp_path / "run"))
    assert_same_run(resumed, uninterrupted)


def test_finished_run_is_not_repeated(tmp_path):
    X, y = generate_data()
    records = []
    first = schuss.train(X, y, optimizer="adam", checkpoint=tmp_path / "run")
    assert_same_run(schuss.train(X, y, optimizer="adam", checkpoint=tmp_path / "run", callback=records.append), first)
    assert not records


def test_changed_options_or_data_are_rejected(tmp_path):
    X, y = generate_data()
    path = tmp_path / "run"
    options = {"optimizer": "adam", "learning_rate": lambda step: 0.01, "checkpoint": path}
    schuss.train(X, y, **options)
    content = path.read_bytes()
    changes = {"alpha": 0.5, "loss": "huber", "optimizer": schuss.Adam(beta1=0.8), "seed": 1, "epochs": 3}
    for name, value in (changes | {"learning_rate": lambda step: 0.02}).items():
        with pytest.raises(schuss.OptionError, match=f"other options: `{name}` was"):
            schuss.train(X, y, **options | {name: value})
    perturbed = X.copy()
    perturbed[40, 2] += 1e-9
    datasets = [((perturbed, y), {}), ((X, -y), {}), ((X[:, :4], y), {}), ((X, y), {"weight": np.arange(1, 91)})]
    for arguments, row_options in datasets:
        with pytest.raises(schuss.DataError, match="other data"):
            schuss.train(*arguments, **options, **row_options)
    assert path.read_bytes() == content


def test_model_file_is_not_overwritten_by_checkpoint(tmp_path):
    path = tmp_path / "model"
    schuss.train(*generate_data()).save(path)
    content = path.read_bytes()
    with pytest.raises(schuss.ModelFileError, match="checkpoint"):
        schuss.train(*generate_data(), checkpoint=path)
    assert path.read_bytes() == content


def test_resume_after_sigkill_is_bitwise_identical(tmp_path, table):
    options = {"optimizer": "adam", "batch_size": 1, "epochs": 400, **STREAMED}
    uninterrupted = schuss.train(table, "y", **options)
    path = tmp_path / "run"
    script = f"import schuss, sys; schuss.train(sys.argv[1], 'y', checkpoint=sys.argv[2], **{options})"
    for delay in np.random.default_rng(0).uniform(0, 0.2, 3):
        previous_mtime = path.exists() and path.stat().st_mtime_ns
        with subprocess.Popen([sys.executable, "-c", script, table, path]) as process:
            while process.poll() is None and previous_mtime == (path.exists() and path.stat().st_mtime_ns):
                time.sleep(0.01)
            time.sleep(delay)
            assert process.poll() is None
            process.kill()
    assert_same_run(schuss.train(table, "y", checkpoint=path, **options), uninterrupted)
