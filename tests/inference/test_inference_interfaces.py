"""The same covariance from memory, a stream, a cluster, a saved model and the commands."""

import io
import json
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from inference_data import assert_same_statistics, generate_table, train_model
from numpy.testing import assert_allclose

import schuss
from schuss import archive
from schuss.cluster import file_ranges
from schuss.cluster.connection import start_local_cluster

TABLE = generate_table()
CASES = [
    ("mse", "classical"),
    ("log_loss", "HC3"),
    ("poisson", "clustered"),
    ("gamma", "HC1"),
    ("softmax", "clustered"),
]


@pytest.fixture(scope="module")
def large_path(tmp_path_factory):
    """A file whose design matrix, and whose sums over 6,000 groups, exceed a budget of 1 MB."""
    path = tmp_path_factory.mktemp("inference") / "large.csv"
    generate_table(12_000).assign(firm=np.arange(12_000) % 6000).sort_values("mse").to_csv(path, index=False)
    return path


def assert_same_inference(model, expected):
    for name in ("coefficient", "standard_error", "rows"):
        assert_allclose(model.get_coefficient_table()[name], expected.get_coefficient_table()[name], rtol=1e-6)
    assert_same_statistics(model, expected, rtol=1e-7)


@pytest.mark.parametrize(("loss", "kind"), CASES)
def test_streamed_errors_equal_in_memory_ones(large_path, loss, kind):
    assert_same_inference(train_model(large_path, loss, kind, memory="1MB"), train_model(large_path, loss, kind))


def test_two_workers_equal_one_process(large_path, monkeypatch):
    monkeypatch.setattr(file_ranges, "SINGLE_SHARD_BYTES", 2**18)
    with start_local_cluster(2, threads=1) as cluster, Client(cluster, set_as_default=False) as client:
        for loss, kind in CASES[1:3]:
            expected = train_model(large_path, loss, kind)
            assert_same_inference(train_model(large_path, loss, kind, cluster=client), expected)
        interval = expected.predict_interval(large_path, cluster=client)
        assert_allclose(pd.DataFrame(interval), pd.DataFrame(expected.predict_interval(large_path)))
        assert_same_inference(
            train_model(TABLE, "mse", "clustered", groups=TABLE.firm.to_numpy(), cluster=client),
            train_model(TABLE, "mse", "clustered"),
        )
        X = TABLE[["x", "year"]].to_numpy()
        options = {"target": TABLE.mse.to_numpy(), "groups": np.arange(400) % 50, "covariance": "clustered"}
        model = schuss.train(da.from_array(X, (150, 2)), cluster=client, **options)
        assert_same_inference(model, schuss.train(X, **options))


@pytest.mark.parametrize(("loss", "kind"), CASES)
def test_saved_model_keeps_its_covariance(tmp_path, loss, kind):
    model = train_model(TABLE, loss, kind)
    model.save(tmp_path / "m.schuss")
    for loaded in (schuss.load(tmp_path / "m.schuss"), pickle.loads(pickle.dumps(model))):
        assert loaded.to_dict() == model.to_dict()
        assert_allclose(loaded.predict_interval(TABLE)["upper"], model.predict_interval(TABLE)["upper"], rtol=1e-13)


def test_invalid_saved_covariance_is_refused(tmp_path):
    path = tmp_path / "m.schuss"
    train_model(TABLE, "mse", "HC1").save(path)
    record, arrays = archive.read_archive(path, "model")
    archive.write_archive(path, "model", record, arrays | {"inference.factor": arrays["inference.factor"][..., 1:]})
    with pytest.raises(schuss.ModelFileError, match=r"`inference\.factor` has shape"):
        schuss.load(path)


def test_commands_show_the_table_and_write_intervals(command):
    TABLE[["x", "year", "region", "firm", "exposure", "poisson"]].to_csv("claims.csv", index=False)
    flags = "--exposure exposure --covariance clustered --groups firm --reference-levels region=east -o m.schuss"
    trained = command("train", "claims.csv", "--target", "poisson", *flags.split())
    expected = train_model(TABLE, "poisson", "clustered", exposure="exposure", reference_levels={"region": "east"})
    for text in ("clustered in 40 groups", "relativity", "AIC", "Wald test"):
        assert text in trained.stdout
    assert next(line for line in trained.stdout.splitlines() if "region=east" in line).split()[1] == "reference"
    shown = json.loads(command("show", "m.schuss", "--json").stdout)["inference"]
    assert_allclose(pd.DataFrame(shown["coefficients"]).p_value, expected.get_coefficient_table()["p_value"], 1e-6)
    assert shown["wald_tests"][2]["df"] == 4
    predicted = command("predict", "m.schuss", "claims.csv", "--interval", "--confidence", "0.9")
    predictions = pd.read_csv(io.StringIO(predicted.stdout))
    assert list(predictions) == ["poisson", "lower", "upper"]
    assert_allclose(predictions, pd.DataFrame(expected.predict_interval(TABLE, 0.9)), rtol=1e-6)


def test_command_writes_an_interval_for_each_probability(command):
    TABLE.to_csv("rows.csv", index=False)
    model = train_model(TABLE, "log_loss", "HC1")
    model.save("m.schuss")
    predictions = pd.read_csv(io.StringIO(command("predict", "m.schuss", "rows.csv", "--interval").stdout))
    assert list(predictions) == ["log_loss", "p(1)", "lower(1)", "upper(1)"]
    assert_allclose(predictions.iloc[:, 1:], pd.DataFrame(model.predict_interval(TABLE)))
    train_model(TABLE, "log_loss", None, reference_levels=None).save("plain.schuss")
    assert "--covariance" in command("predict", "plain.schuss", "rows.csv", "--interval").stderr
