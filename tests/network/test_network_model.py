"""A network through the public interface: defaults, streaming, checkpoints, updates, files, export and refusals."""

import json
import subprocess
import sys
import time

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_network import flatten_layers, generate_table
from scipy import sparse

import schuss
from schuss import archive
from schuss.training import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Missing values:schuss.DataWarning")

TABLE = generate_table(2000)
TEST_TABLE = generate_table(500, seed=1)
X = TABLE[["a", "b"]].to_numpy()
QUICK = {"model": "mlp", "hidden_sizes": [24, 8], "epochs": 3}


class Crash(Exception):
    pass


@pytest.fixture(scope="module")
def model():
    return schuss.train(TABLE, "y", model="mlp")


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    generate_table(20_000).to_csv(path, index=False, float_format="%.4f")
    return path


def test_untuned_network_fits_raw_table(model):
    assert model.evaluate(TEST_TABLE)["rmse"] < 0.2 < 1 < schuss.train(TABLE, "y").evaluate(TEST_TABLE)["rmse"]
    assert (model.family, model.converged, model.gap) == ("mlp", False, None)
    assert "validation loss" in model.stop_reason
    assert model.stop_reason in model.summary()
    assert model.validation_metrics["rows"] == pytest.approx(200, abs=40)
    assert json.loads(json.dumps(model.to_dict()))["network"]["embeddings"] == 4


def test_best_epoch_is_returned(model):
    best_loss = model.history["validation_loss"].min() * model.fit.network.target_unit**2
    assert model.validation_metrics["rmse"] ** 2 == pytest.approx(best_loss, rel=1e-4)


def test_outliers_do_not_distort_scaling():
    corrupted = TABLE.assign(b=TABLE.b.mask(TABLE.index < 3, 1e12))
    assert schuss.train(corrupted, "y", model="mlp", epochs=20).evaluate(TEST_TABLE)["rmse"] < 0.3


def test_words_enter_as_embeddings():
    rng = np.random.default_rng(0)
    first, second = rng.integers(2, size=(2, 1500))
    fillers = rng.integers(200, size=(1500, 3))
    texts = [
        f"{['quite', 'not'][i]} {' '.join(f'word{k}' for k in filler)} {['bad', 'good'][j]}"
        for i, j, filler in zip(first, second, fillers, strict=True)
    ]
    frame = pd.DataFrame({"text": texts, "y": first != second})
    model = schuss.train(frame[:1200], "y", model="mlp", text=["text"], hidden_sizes=32, epochs=30)
    assert model.to_dict()["network"]["dense_inputs"] == 0
    assert model.evaluate(frame[1200:])["accuracy"] > 0.95


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "poisson", "exposure": "years"},
        {"loss": "negative_binomial", "exposure": "years"},
        {"loss": "tweedie", "exposure": "years"},
        {"loss": "huber"},
        {"target_transform": "log1p"},
    ],
    ids=str,
)
def test_predictions_are_in_target_units(options, tmp_path):
    years = np.random.default_rng(0).uniform(0.8, 1.2, len(TABLE))
    means = 40 * years * np.exp(np.cos(2 * TABLE.b))
    frame = pd.DataFrame({"b": TABLE.b, "years": years, "y": np.random.default_rng(1).poisson(means)})
    model = schuss.train(frame, "y", model="mlp", hidden_sizes=32, epochs=15, **options)
    model.save(tmp_path / "model")
    assert np.median(np.abs(schuss.load(tmp_path / "model").predict(frame) / means - 1)) < 0.08


def test_default_validation_rows_follow_time():
    model = schuss.train(TABLE.assign(day=np.arange(len(TABLE)) // 500), "y", time="day", **QUICK)
    assert model.validation_metrics["rows"] == 500


def test_streamed_fit_is_as_accurate_as_resident(large_file):
    streamed, resident = (schuss.train(large_file, "y", **QUICK, **options) for options in ({"memory": "1MB"}, {}))
    assert streamed.evaluate(TEST_TABLE)["rmse"] < 1.25 * resident.evaluate(TEST_TABLE)["rmse"] < 0.4


@pytest.mark.parametrize("options", [{}, {"memory": "1MB"}, {"optimizer": "adamw", "dropout": 0.2, "average": True}])
def test_run_resumes_to_same_bits_after_each_save(large_file, options, tmp_path, monkeypatch):
    expected = schuss.train(large_file, "y", **QUICK, **options)
    save_state = checkpoint.Checkpoint.save_state
    crash_count = 0

    def save_and_crash(self, state):
        save_state(self, state)
        if crash_count < 4 and not state.is_stopped:
            raise Crash

    monkeypatch.setattr(checkpoint.Checkpoint, "save_state", save_and_crash)
    while True:
        try:
            resumed = schuss.train(large_file, "y", checkpoint=tmp_path / "checkpoint", **QUICK, **options)
            break
        except Crash:
            crash_count += 1
    assert crash_count >= 2
    assert_array_equal(flatten_layers(resumed.layers), flatten_layers(expected.layers))
    assert_array_equal(resumed.history["loss"], expected.history["loss"])


def test_killed_command_resumes_to_same_bits(large_file, command, tmp_path):
    arguments = ["train", large_file, "--target", "y", "--model", "mlp", "--hidden-sizes", "24,8", "--epochs", "25"]
    arguments += ["--patience", "25"]
    assert command(*arguments, "-o", "expected").returncode == 0
    arguments += ["--checkpoint", "checkpoint", "-o", "resumed"]
    with subprocess.Popen([sys.executable, "-m", "schuss", *map(str, arguments)], cwd=tmp_path) as process:
        while not (tmp_path / "checkpoint").exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert not (tmp_path / "resumed").exists()
    assert command(*arguments).returncode == 0
    assert_array_equal(*(flatten_layers(schuss.load(tmp_path / name).layers) for name in ("resumed", "expected")))


def test_updates_continue_one_run():
    options = {"model": "mlp", "hidden_sizes": 16, "optimizer": "adamw", "dropout": 0.1}
    expected = schuss.train(TABLE, "y", epochs=3, **options)
    updated = schuss.train(TABLE, "y", epochs=1, **options).update(TABLE).update(TABLE)
    assert_array_equal(flatten_layers(updated.layers), flatten_layers(expected.layers))


def test_loaded_model_updates_identically_and_learns_new_level(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = schuss.load(tmp_path / "model")
    assert_array_equal(loaded.predict(TEST_TABLE), model.predict(TEST_TABLE))
    assert loaded.summary() == model.summary()

    is_red = TABLE.color == "red"
    renamed = TABLE.assign(color=TABLE.color.mask(is_red, "crimson"))
    original = schuss.Model(model.encoder, model.fit)
    with pytest.warns(schuss.DataWarning, match="Unseen levels"):
        error_before = original.evaluate(renamed[is_red])["rmse"]
    for each in (original, loaded):
        each.update(renamed, epochs=10)
    assert_array_equal(loaded.predict(TEST_TABLE), original.predict(TEST_TABLE))
    assert loaded.evaluate(renamed[is_red])["rmse"] < 0.3 < 1 < error_before


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("network.columns", lambda array: array + 1),
        ("network.numeric_features", lambda array: array + 1000),
        ("network.table", lambda array: array[:, 1:]),
        ("network.sparse_scales", lambda array: array[1:]),
        ("params", lambda array: array * np.nan),
    ],
)
def test_invalid_model_file_is_refused(model, name, change, tmp_path):
    model.save(tmp_path / "model")
    record, arrays = archive.read_archive(tmp_path / "model", "model")
    archive.write_archive(tmp_path / "model", "model", record, {**arrays, name: change(arrays[name])})
    with pytest.raises(schuss.ModelFileError):
        schuss.load(tmp_path / "model")


def run_onnx(model, columns):
    graph = model.to_onnx()
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    feed = {
        tensor.name: np.asarray(columns[tensor.name], float)
        if tensor.type == "tensor(double)"
        else np.array(list(map(str, columns[tensor.name])), object)
        for tensor in session.get_inputs()
    }
    return session.run(None, feed)


@pytest.mark.filterwarnings("ignore::schuss.DataWarning")
def test_onnx_reproduces_table_model(model):
    rows = TEST_TABLE.assign(color=TEST_TABLE.color.replace("red", "unseen"), b=TEST_TABLE.b.mask(TEST_TABLE.a > 1e6))
    assert_allclose(run_onnx(model, rows)[0], model.predict(rows), atol=1e-9)
    categories_only = schuss.train(TABLE, "y", features=["color"], **QUICK)
    assert_allclose(run_onnx(categories_only, rows)[0], categories_only.predict(rows), atol=1e-9)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_onnx_reproduces_array_classifier(is_sparse):
    matrix = np.hstack([X, sparse.random_array((len(X), 20), density=0.02, rng=0).toarray()])
    data = sparse.csr_array(matrix) if is_sparse else matrix
    model = schuss.train(data, np.digitize(TABLE.y, [0, 1]), loss="log_loss", activation="tanh", **QUICK)
    labels, probabilities = run_onnx(model, {"X": matrix})
    assert_array_equal(labels, model.predict(data))
    assert_allclose(probabilities, model.predict_proba(data), atol=1e-9)


def test_cross_validation_compares_families():
    table = schuss.cross_validate(TABLE, "y", folds=2, model=["linear", "mlp"], epochs=10).table
    errors = pd.DataFrame(table).groupby("model").rmse.mean()
    assert errors["mlp"] < errors["linear"] / 2


def test_report_describes_network(model, tmp_path):
    model.save_report(tmp_path / "report.html", TEST_TABLE[["b", "y", "a", "c", "color", "is_new"]])
    assert "piecewise-linear bins" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_local_sgd_on_sorted_partitions_is_accurate(large_file):
    import dask.dataframe as dd

    partitions = dd.from_pandas(pd.read_csv(large_file).sort_values("y"), npartitions=4)
    model = schuss.train(partitions, "y", model="mlp", hidden_sizes=[32, 32], batch_size=32, epochs=6, cluster=2)
    assert model.rounds >= 6
    assert model.evaluate(TEST_TABLE)["rmse"] < 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "CPU only.*cuda"),
        ({"l1_ratio": 0.5}, "l1_ratio"),
        ({"monotonic": {"b": "increasing"}}, "monotonic"),
        ({"alpha": "cv"}, "one number"),
        ({"covariance": "HC0"}, "covariance"),
        ({"hidden_sizes": [8, 0]}, "hidden_sizes"),
        ({"activation": "sigmoid"}, "activation"),
        ({"dropout": 1}, "dropout"),
        ({"dropout": 0.5, "optimizer": "svrg"}, "mini-batches"),
        ({"initial": "zeros"}, "initial"),
        ({"model": "linear", "hidden_sizes": 8}, "hidden_sizes.*mlp"),
    ],
    ids=str,
)
def test_unsupported_option_is_refused_by_name(options, message):
    with pytest.raises(schuss.OptionError, match=message):
        schuss.train(TABLE, "y", **{"model": "mlp"} | options)


def test_network_beyond_memory_budget_is_refused():
    with pytest.raises(schuss.ResourceError, match="hidden_sizes"):
        schuss.train(X, TABLE.y, model="mlp", hidden_sizes=[10**6, 10**6])


def test_methods_of_other_families_are_refused_by_name(model):
    assert not hasattr(model, "coef")
    for call in (model.get_term_table, model.get_coefficient_table, lambda: model.explain_predictions(TABLE)):
        with pytest.raises(schuss.OptionError, match="mlp"):
            call()
    with pytest.raises(schuss.OptionError, match="hidden_sizes"):
        model.update(TABLE, hidden_sizes=[3])


def test_large_rate_raises_divergence_error():
    with pytest.raises(schuss.DivergenceError, match="learning_rate"):
        schuss.train(X, TABLE.y, optimizer="sgd", learning_rate=100, **QUICK)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("standardize", [True, False])
def test_non_finite_input_is_refused(value, standardize):
    rows = X[:, 1:].copy()
    model = schuss.train(rows, TABLE.y, **QUICK, standardize=standardize)
    rows[7] = value
    with pytest.raises(schuss.DataError):
        model.predict(rows)
    with pytest.raises(schuss.DataError):
        schuss.train(rows, TABLE.y, **QUICK, standardize=standardize)
