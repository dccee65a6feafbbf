"""The summary's fit, validation metrics and row options, checked against `evaluate` and scikit-learn."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pyarrow
import pytest
from sklearn import metrics

import schuss
from schuss.formulas.shuffling import hash_row_indices


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    town = rng.choice(["Oslo", "Bergen", "Molde"], 400, p=[0.8, 0.1, 0.1])
    score = x + (town == "Oslo")
    columns = {"x": x, "town": town, "n": rng.uniform(1, 9, 400), "years": rng.uniform(0.5, 2, 400)}
    columns["price"] = 2e5 + 3e4 * (score + rng.normal(size=400))
    columns["claims"] = rng.poisson(np.exp(score / 2) * columns["years"])
    columns["sold"] = np.where(score + rng.logistic(size=400) > 0, "yes", "no")
    return pd.DataFrame(columns)


def train_model(table, target, **options):
    return schuss.train(table, target, features=["x", "town"], **options)


def get_line(model, label):
    (line,) = [line for line in model.summary().splitlines() if line.startswith(f"  {label} ")]
    return line


def parse_fit_line(model):
    """Return the metric's name, its value, the null model's value and the explained fraction."""
    name, *numbers = re.match(
        r"  fit +(.+) (\S+) \(null model (\S+)\), [RD]2 (\S+), on the training rows", model.summary().splitlines()[1]
    ).groups()
    return name, *map(float, numbers)


@pytest.mark.parametrize(
    ("target", "options", "name", "metric"),
    [
        ("price", {}, "RMSE", metrics.root_mean_squared_error),
        ("price", {"loss": "squared_error"}, "RMSE", metrics.root_mean_squared_error),
        ("claims", {"loss": "poisson"}, "deviance", metrics.mean_poisson_deviance),
        ("price", {"loss": "gamma"}, "deviance", metrics.mean_gamma_deviance),
    ],
)
def test_first_line_compares_fit_with_null_model(table, target, options, name, metric):
    model = train_model(table, target, **options)
    metric_name, value, null_value, _ = parse_fit_line(model)
    assert metric_name == name
    assert value == pytest.approx(metric(table[target], model.predict(table)), rel=1e-5)
    assert null_value == pytest.approx(metric(table[target], np.full(400, table[target].mean())), rel=1e-5)


def test_classifier_compares_log_loss_with_class_frequencies(table):
    model = train_model(table, "sold")
    probabilities = model.predict_proba(table)
    expected = (
        "log loss",
        metrics.log_loss(table.sold, probabilities),
        metrics.log_loss(table.sold, np.full(400, (table.sold == "yes").mean())),
        metrics.d2_log_loss_score(table.sold, probabilities),
    )
    assert parse_fit_line(model) == pytest.approx(expected, abs=1e-4)


def test_certificate_takes_one_line(table):
    model = train_model(table, "sold")
    assert [line for line in model.summary().splitlines() if "minimum" in line] == [get_line(model, "converged")]
    assert f"yes: objective {model.objective:.6g}, within {model.gap:.1e}" in get_line(model, "converged")
    stopped = train_model(table, "sold", optimizer="sgd", epochs=1)
    assert f"not shown: {stopped.stop_reason}" in get_line(stopped, "converged")


def test_loss_line_gives_epsilon_in_target_units(table):
    assert get_line(train_model(table, "price", loss="huber", epsilon=5000), "loss").endswith("huber, epsilon 5000")


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("price", {}),
        ("price", {"weight": "n", "optimizer": "sgd", "learning_rate": 0.2, "patience": 2}),
        ("claims", {"loss": "poisson", "exposure": "years", "seed": 3}),
        ("sold", {"class_weight": "balanced", "alpha": "cv"}),
    ],
)
def test_validation_fraction_reports_metrics_of_returned_model(table, target, options):
    model = train_model(table, target, validation=0.25, **options)
    held_out = table[hash_row_indices(np.arange(400.0), options.get("seed", 0)) < 0.25]
    assert model.fit.row_count == 400 - len(held_out)
    assert model.validation_metrics == pytest.approx(model.evaluate(held_out))


@pytest.mark.filterwarnings("ignore::schuss.DataWarning")
def test_validation_file_with_unseen_level_matches_evaluate_after_reload(table, command):
    table[:300].to_csv("train.csv", index=False)
    table[300:].replace({"Oslo": "Alta"}).to_csv("valid.csv", index=False)
    arguments = "-t", "price", "--features", "x,town", "--validation", "valid.csv", "-o", "m.schuss"
    summary = command("train", "train.csv", *arguments).stdout
    expected = json.loads(command("evaluate", "m.schuss", "valid.csv", "--json").stdout)
    assert f"  validation  RMSE {expected['rmse']:.6g}, R2 {expected['r2']:.4f}," in summary
    assert json.loads(command("show", "m.schuss", "--json").stdout)["validation"] == pytest.approx(expected)
    assert pickle.loads(pickle.dumps(schuss.load("m.schuss"))).validation_metrics == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::schuss.DataWarning")
def test_validation_from_standard_input_matches_evaluate(table, command):
    table[:300].to_csv("train.csv", index=False)
    rows = table[300:].replace({"Oslo": "Alta"})
    arguments = "-t", "price", "--features", "x,town", "--validation", "-", "-o", "m.schuss"
    assert command("train", "train.csv", *arguments, stdin=rows.to_csv(index=False)).returncode == 0
    model = schuss.load("m.schuss")
    assert model.validation_metrics == pytest.approx(model.evaluate(rows))


def test_validation_from_arrow_stream_matches_evaluate(table):
    model = train_model(table[:300], "price", validation=pyarrow.table(table[300:]).to_reader())
    assert model.validation_metrics == pytest.approx(model.evaluate(table[300:]))


def test_update_replaces_validation_metrics(table):
    model = train_model(table[:200], "price", validation=0.2).update(table[200:300], validation=table[300:])
    assert model.validation_metrics == pytest.approx(model.evaluate(table[300:]))
    assert model.update(table[300:]).validation_metrics is None
    assert "  validation" not in model.summary()


def test_validation_metrics_on_cluster_match_evaluate(table):
    distributed = pytest.importorskip("distributed")
    from schuss.cluster.connection import start_local_cluster

    with start_local_cluster(1, 1) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        model = train_model(table, "price", weight="n", validation=0.25, cluster=client)
        held_out = table[hash_row_indices(np.arange(400.0), 0) < 0.25]
        assert model.validation_metrics == pytest.approx(model.evaluate(held_out))
        with pytest.warns(schuss.DataWarning, match="'n'.*update is unweighted"):
            model.update(table.drop(columns="n"), validation=held_out, cluster=client)
        assert model.validation_metrics == pytest.approx(model.evaluate(held_out))


@pytest.mark.parametrize(("option", "column"), [("weight", "n"), ("offset", "years"), ("exposure", "years")])
def test_summary_and_json_name_row_option(table, option, column):
    model = train_model(table, "claims", loss="poisson", **{option: column})
    assert get_line(model, option).split() == [option, column]
    row_options = {name: model.to_dict()[name] for name in ("weight", "offset", "exposure")}
    assert row_options == {"weight": None, "offset": None, "exposure": None, option: column}


def test_array_weight_is_named_and_its_absence_warned(table):
    X = table[["x"]].to_numpy()
    model = schuss.train(X, table.price, weight=table.n)
    assert model.to_dict()["weight"] is True
    assert "given as values" in get_line(model, "weight")
    with pytest.warns(schuss.DataWarning, match="array of weights"):
        model.evaluate(X, table.price)


@pytest.mark.parametrize("method", ["evaluate", "update"])
def test_absent_weight_column_is_named_in_warning(table, method):
    model = train_model(table, "price", weight="n")
    with pytest.warns(schuss.DataWarning, match="weight column 'n'.* unweighted") as records:
        getattr(model, method)(table.drop(columns="n"))
    assert [warning.filename for warning in records] == [__file__]


@pytest.mark.filterwarnings("error")
def test_no_weight_warning_when_weight_is_present_or_not_needed(table):
    model = train_model(table, "price", weight="n")
    unweighted = table.drop(columns="n")
    assert model.evaluate(table.assign(n=1)) == pytest.approx(model.evaluate(unweighted, weight=1.0))
    assert len(model.predict(unweighted)) == 400
    assert train_model(table, "price").evaluate(unweighted)["rows"] == 400


def test_command_shows_stop_reason_with_flag(table, command):
    table[["x", "price"]].to_csv("t.csv", index=False)
    summary = command("train", "t.csv", "-t", "price", "--optimizer", "gd", "--gradient-tol", "1e-5").stdout
    assert "fell below --gradient-tol 1e-05;" in summary


def test_streamed_validation_covers_rows_that_training_held_out(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(60_000, 4)), columns=["a", "b", "c", "y"])
    rows.to_parquet(tmp_path / "rows.parquet")
    model = schuss.train(tmp_path / "rows.parquet", "y", validation=0.2, memory="1MB", standardize=False)
    assert model.validation_metrics["rows"] + model.fit.row_count == 60_000
    assert model.validation_metrics["rmse"] ** 2 == pytest.approx(model.history["validation_loss"][-1], rel=1e-9)


def test_quantile_fit_of_noise_is_no_better_than_null_model():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    y = rng.normal(size=2000)
    name, _, null_value, explained = parse_fit_line(schuss.train(X, y, loss="quantile", quantile=0.1))
    assert name == "pinball loss"
    assert null_value == pytest.approx(
        metrics.mean_pinball_loss(y, np.full(2000, np.quantile(y, 0.1)), alpha=0.1), rel=1e-3
    )
    assert abs(explained) < 0.01


def test_perfect_fit_still_shows_null_model():
    _, value, null_value, _ = parse_fit_line(schuss.train([[0], [1], [2], [3]], [1.0, 3, 5, 7]))
    assert (value, null_value) == pytest.approx((0, np.std([1, 3, 5, 7])), abs=1e-5)
