"""Models and checkpoints of format 1 load, predict, update and resume as they did in the release that wrote them."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import schuss
from schuss import archive
from tests.golden.cases import CASES, DIRECTORY

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")

AUTOMATIC_SOLVERS = {"exact Newton", "stochastic Newton", "stochastic dual", "stochastic primal-dual"}
CHECKPOINT_CASES = [name for name, case in CASES.items() if case.save_count]


def read_expected(name):
    return json.loads((DIRECTORY / "expected" / f"{name}.json").read_text())


def load_model(name):
    return schuss.load(DIRECTORY / "models" / f"{name}.schuss")


def copy_checkpoint(name, directory):
    return shutil.copy(DIRECTORY / "checkpoints" / f"{name}.schuss", directory)


def assert_equal_to_rounding(scores, expected_scores):
    """Vector width and fused multiply-add change the last bits between processors."""
    assert_allclose(scores, expected_scores, rtol=0, atol=1e-7 * np.abs(expected_scores).max())


def assert_same_definition(model, expected):
    assert model.feature_names[:100] == expected["feature_names"]
    assert len(model.feature_names) == expected["feature_count"]
    assert model.fit.row_count == expected["row_count"]
    assert model.fit.loss_name == expected["loss"]
    assert model.alpha == pytest.approx(expected["alpha"], rel=1e-9)


def get_error(metrics):
    """Return the metric that is nearest to the training loss. Lower is better."""
    name = next((name for name in ("deviance", "pinball", "log_loss", "rmse") if name in metrics), None)
    return metrics[name] if name else 1 - metrics["accuracy"]


def test_golden_files_cover_every_solver_with_a_checkpoint():
    assert {read_expected(name)["solver"] for name in CHECKPOINT_CASES} >= AUTOMATIC_SOLVERS


@pytest.mark.parametrize("name", CASES)
def test_model_predicts_the_same_before_and_after_saving_again(name, tmp_path):
    case = CASES[name]
    expected = read_expected(name)
    load_model(name).save(tmp_path / "model.schuss")
    for model in (load_model(name), schuss.load(tmp_path / "model.schuss")):
        assert_same_definition(model, expected)
        assert_equal_to_rounding(case.compute_scores(model), expected["scores"])
        predictions = model.predict(case.get_arguments(new=True)[0])[:30].tolist()
        if model.classes is None:
            assert_equal_to_rounding(predictions, expected["predictions"])
        else:
            assert predictions == expected["predictions"]
        assert model.summary()
        assert json.dumps(model.to_dict())


@pytest.mark.parametrize("name", CASES)
def test_update_continues_from_the_saved_state(name):
    """A named optimizer takes the same steps. The automatic update chooses its own, and must fit no worse."""
    case = CASES[name]
    expected = read_expected(name)
    model = case.update_model(load_model(name))
    if model.fit.config.optimizer is None:
        error = get_error(model.evaluate(*case.get_arguments(new=True)))
        assert error <= 1.05 * get_error(expected["updated_metrics"])
    else:
        assert_equal_to_rounding(case.compute_scores(model), expected["updated_scores"])


@pytest.mark.parametrize("name", CHECKPOINT_CASES)
def test_checkpoint_resumes_with_the_reading_and_defaults_of_format_1(name, tmp_path):
    case = CASES[name]
    expected = read_expected(name)
    epochs = []
    path = copy_checkpoint(name, tmp_path)
    model = case.train_model(checkpoint=path, callback=lambda line: epochs.append(line["epoch"]))
    assert epochs[0] == expected["checkpoint_epoch"] + 1
    assert_same_definition(model, expected)
    assert model.stop_reason == expected["stop_reason"]
    if expected["solver"] in AUTOMATIC_SOLVERS:
        assert model.converged
        assert model.objective == pytest.approx(expected["objective"], rel=case.options.get("tol", 1e-4))
    else:
        assert_equal_to_rounding(case.compute_scores(model), expected["scores"])


@pytest.mark.parametrize("name", ["postcodes_csv", "weighted_alpha_adam", "update_adam"])
def test_rewritten_checkpoint_keeps_its_defaults_version(name, tmp_path):
    case = CASES[name]
    path = copy_checkpoint(name, tmp_path)
    case.train_model(checkpoint=path)
    assert archive.read_archive(path, "checkpoint")[0]["defaults_version"] == 1
    model = case.train_model(checkpoint=path)
    assert_equal_to_rounding(case.compute_scores(model), read_expected(name)["scores"])


def test_new_checkpoint_has_the_current_format_and_defaults(tmp_path):
    path = tmp_path / "run.schuss"
    case = CASES["postcodes_csv"]
    model = case.train_model(checkpoint=path)
    with np.load(path) as file:
        header = json.loads(file["schuss.json"])
    assert header["version"] == 2
    assert header["record"]["defaults_version"] == 2
    assert model.feature_names == case.train_model().feature_names
