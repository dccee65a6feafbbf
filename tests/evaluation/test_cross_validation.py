"""`schuss.cross_validate`, against scikit-learn on the same folds and against training on each fold's rows."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import model_selection
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import schuss

ROW_COUNT = 600
FEATURES = ["x", "z", "city"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(3, 2, ROW_COUNT), "z": rng.normal(size=ROW_COUNT)}).round(4)
    frame["city"] = rng.choice(["Oslo", "Lima", "Quito"], ROW_COUNT)
    score = 0.4 * (frame.x - 3) - 0.5 * frame.z + (frame.city == "Lima")
    return frame.assign(
        value=(score + rng.normal(size=ROW_COUNT)).round(4),
        label=np.where(score + rng.logistic(size=ROW_COUNT) > 1.5, "yes", "no"),
        claims=rng.poisson(np.exp(score)),
        customer=rng.integers(40, size=ROW_COUNT),
        day=(pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.permutation(ROW_COUNT), "D")).strftime("%Y-%m-%d"),
    )


@pytest.fixture(scope="module")
def path(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("folds") / "table.csv"
    table.to_csv(path, index=False)
    return path


def build_pipeline(estimator):
    return make_pipeline(
        make_column_transformer((StandardScaler(), ["x", "z"]), (OneHotEncoder(), ["city"])), estimator
    )


@pytest.mark.parametrize(
    ("target", "options", "estimator", "scorers"),
    [
        (
            "value",
            {"alpha": 0},
            Ridge(1e-9),
            {"rmse": "neg_root_mean_squared_error", "mae": "neg_mean_absolute_error", "r2": "r2"},
        ),
        (
            "label",
            {},
            LogisticRegression(tol=1e-10),
            {
                "log_loss": "neg_log_loss",
                "auc": "roc_auc",
                "accuracy": "accuracy",
                "average_precision": "average_precision",
                "f1": "f1",
            },
        ),
        (
            "claims",
            {"loss": "poisson", "alpha": 0.1},
            PoissonRegressor(alpha=0.1, tol=1e-10),
            {"deviance": "neg_mean_poisson_deviance"},
        ),
    ],
    ids=["mse", "log_loss", "poisson"],
)
def test_scores_match_scikit_learn_on_the_same_folds(table, path, target, options, estimator, scorers):
    result = schuss.cross_validate(path, target, features=FEATURES, tol=1e-12, **options)
    y = table.label == "yes" if target == "label" else table[target]
    folds = model_selection.PredefinedSplit(result.row_folds)
    expected = model_selection.cross_validate(build_pipeline(estimator), table, y, cv=folds, scoring=scorers)
    for name, scorer in scorers.items():
        sign = -1 if scorer.startswith("neg_") else 1
        assert_allclose(result.table[name], sign * expected[f"test_{name}"], rtol=1e-6, err_msg=name)
        assert result.summary[name] == pytest.approx(result.table[name].mean())


@pytest.mark.parametrize("to_matrix", [np.array, sparse.csr_array, sparse.coo_matrix])
def test_array_with_weights_and_fold_labels(table, to_matrix):
    X = table[["x", "z"]].to_numpy()
    y = table.value.to_numpy()
    weight = 1.0 + np.arange(ROW_COUNT) % 4
    labels = np.arange(ROW_COUNT) % 3
    result = schuss.cross_validate(to_matrix(X), y, folds=labels, weight=weight, alpha=0)
    assert result.table["fold"].tolist() == [0, 1, 2]
    for label, r2 in enumerate(result.table["r2"]):
        is_test = labels == label
        estimator = Ridge(1e-9).fit(X[~is_test], y[~is_test], weight[~is_test])
        assert r2 == pytest.approx(estimator.score(X[is_test], y[is_test], weight[is_test]))


@pytest.mark.filterwarnings("ignore::schuss.DataWarning")
def test_encoding_is_learned_within_each_fold(table):
    frame = table[[*FEATURES, "value"]].assign(fold=np.arange(ROW_COUNT) % 2, size=np.arange(ROW_COUNT) % 7 / 2)
    frame["note"] = [f"order of {index % 50} parts for the site {index % 9} north" for index in range(ROW_COUNT)]
    frame.loc[[0, 2], "city"] = "Bergen"
    frame.loc[[4, 6, 7], "x"] = 500, np.nan, np.nan
    frame.loc[8, "note"] = "words of no other row"
    result = schuss.cross_validate(frame, "value", folds="fold", text=["note"])
    for label, model in enumerate(result.models):
        expected = schuss.train(frame[frame.fold != label], "value", ignore=["fold"], text=["note"])
        assert model.feature_names == expected.feature_names
        assert_allclose(model.predict(frame), expected.predict(frame), rtol=1e-9)
        for name, value in expected.evaluate(frame[frame.fold == label]).items():
            assert result.table[name][label] == pytest.approx(value)
    assert ["city=Bergen" in model.feature_names for model in result.models] == [False, True]


def test_folds_are_stratified_and_seeded(table):
    result = schuss.cross_validate(table, "label", features=FEATURES)
    counts = pd.crosstab(result.row_folds, table.label)
    assert (counts.max() - counts.min()).max() <= 1
    assert result.table["rows"].tolist() == [120] * 5
    assert result.table["training_rows"].tolist() == [480] * 5
    reseeded = schuss.cross_validate(table, "label", features=["x"], seed=1)
    assert 0.1 < np.mean(reseeded.row_folds == result.row_folds) < 0.3


def test_group_is_within_one_fold_and_is_no_feature(table):
    result = schuss.cross_validate(table[["x", "customer", "value"]], "value", folds=4, groups="customer")
    assert table.assign(fold=result.row_folds).groupby("customer").fold.nunique().max() == 1
    expected_sizes = [len(test) for _, test in model_selection.GroupKFold(4).split(table, groups=table.customer)]
    assert sorted(result.table["rows"]) == sorted(expected_sizes)
    assert result.models[0].feature_names == ["x"]


def test_time_folds_match_time_series_split(table, path):
    result = schuss.cross_validate(path, "value", folds=3, time="day", features=FEATURES, alpha=0)
    ordered = table.sort_values("day")
    folds = model_selection.TimeSeriesSplit(3)
    expected = model_selection.cross_val_score(build_pipeline(Ridge(1e-9)), ordered, ordered.value, cv=folds)
    assert_allclose(result.table["r2"], expected, rtol=1e-6)
    assert result.table["training_rows"].tolist() == [150, 300, 450]
    assert_array_equal(result.row_folds[ordered.index], np.arange(ROW_COUNT) // 150)


def test_equal_times_stay_in_one_fold(table):
    result = schuss.cross_validate(table, "value", folds=3, time=table.customer // 7, features=["x"])
    folds_by_time = pd.Series(result.row_folds).groupby(table.customer // 7)
    assert folds_by_time.nunique().max() == 1
    assert folds_by_time.max().is_monotonic_increasing


def test_validation_by_time_holds_out_the_latest_rows(table, path):
    model = schuss.train(path, "value", validation=0.25, time="day", features=FEATURES)
    ordered = table.sort_values("day")
    expected = schuss.train(ordered[:450], "value", features=FEATURES)
    assert model.validation_metrics == pytest.approx(expected.evaluate(ordered[450:]))


def test_validation_by_group_holds_out_whole_groups(table):
    frame = table[["value", "customer"]].assign(name="c" + table.customer.astype(str))
    model = schuss.train(frame, "value", validation=0.25, groups="customer")
    is_trained = ("name=" + frame["name"]).isin(model.feature_names)
    assert model.validation_metrics["rows"] == (~is_trained).sum() == pytest.approx(150, abs=15)


def test_streamed_result_equals_the_result_in_memory(table, tmp_path):
    pd.concat([table] * 40).to_csv(tmp_path / "large.csv", index=False)
    options = {"folds": 2, "features": FEATURES, "tol": 1e-12}
    expected = schuss.cross_validate(tmp_path / "large.csv", "label", **options)
    streamed = schuss.cross_validate(tmp_path / "large.csv", "label", memory="1MB", **options)
    assert_array_equal(streamed.row_folds, expected.row_folds)
    assert_allclose(streamed.table["log_loss"], expected.table["log_loss"], rtol=1e-6)


def test_rows_without_a_target_are_in_no_fold(table):
    result = schuss.cross_validate(table.assign(value=table.value.mask(table.index < 10)), "value", 2, features=["x"])
    assert_array_equal(result.row_folds == 0, table.index < 10)
    assert "no target or a weight of 0: 10." in str(result)


def test_additive_model_is_trained_on_each_folds_rows(table):
    options = {"features": FEATURES, "linear_features": ["z"], "monotonic": {"x": "increasing"}}
    result = schuss.cross_validate(table, "value", 2, model=["linear", "additive"], alpha="cv", **options)
    assert result.models[0].path is not None
    expected = schuss.train(table[result.row_folds == 2], "value", model="additive", **options)
    assert result.table["rmse"][2] == pytest.approx(expected.evaluate(table[result.row_folds == 1])["rmse"])


def test_families_share_folds_and_get_their_own_options(table):
    options = {"folds": 2, "features": FEATURES}
    result = schuss.cross_validate(
        table, "value", model=["linear", "mlp"], l1_ratio=1, alpha=[0.1, 0.2], hidden_sizes=[4], **options
    )
    assert result.table["model"].tolist() == ["linear", "linear", "mlp", "mlp"]
    assert [model.alpha for model in result.models[:2]] == [0.1, 0.1]
    assert result.models[2].layers[0][1].shape == (4,)
    alone = schuss.cross_validate(table, "value", model="mlp", hidden_sizes=[4], **options)
    assert_array_equal(result.table["rmse"][2:], alone.table["rmse"])
    assert [line.get_label() for line in result.plot().axes[0].lines][:2] == ["linear", "mlp"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"folds": 1}, schuss.OptionError, "must be a whole number from 2"),
        ({"folds": 700}, schuss.DataError, "at least 700 rows with a target, but there are 600"),
        ({"folds": [0, 1]}, schuss.DataError, "600 rows, but the folds has 2 values"),
        ({"folds": np.zeros(ROW_COUNT)}, schuss.DataError, "at least two labels"),
        ({"groups": "city"}, schuss.DataError, "at least 5 groups, but there are 3"),
        ({"time": "city"}, schuss.DataError, "needs dates or numbers"),
        ({"time": [np.nan, *range(ROW_COUNT - 1)]}, schuss.DataError, "every row needs a time"),
        ({"time": "day", "groups": "customer"}, schuss.OptionError, "not by both"),
        ({"time": "day", "folds": "city"}, schuss.OptionError, "a number of periods"),
        ({"checkpoint": "run.checkpoint"}, schuss.OptionError, "takes no `checkpoint`"),
        ({"model": ["linear", "tree"]}, schuss.OptionError, "not 'tree'"),
        ({"model": ["additive", "mlp"], "alpha": "cv"}, schuss.OptionError, "does not support `alpha='cv'`"),
        ({"hidden_sizes": [4]}, schuss.OptionError, "`hidden_sizes` needs"),
    ],
)
def test_invalid_arguments_are_refused(table, options, error, message):
    with pytest.raises(error, match=message):
        schuss.cross_validate(table, "value", features=["x"], **options)


def test_class_with_one_row_is_named(table):
    with pytest.raises(schuss.DataError, match="The class 'maybe' has one row"):
        schuss.cross_validate(table.assign(label=["maybe", *table.label[1:]]), "label", features=["x"])


def test_command_matches_python(command, path, tmp_path):
    arguments = "cross-validate", path, "--target", "label", "--features", "x,z", "--folds", 3, "--threshold", 0.3
    expected = schuss.cross_validate(path, "label", folds=3, features=["x", "z"], threshold=0.3)
    status, output, _ = command(*arguments, "--json", "-o", "folds.csv")
    assert status == 0
    assert [fold["recall"] for fold in json.loads(output)["folds"]] == expected.table["recall"].tolist()
    assert_allclose(pd.read_csv(tmp_path / "folds.csv").null_log_loss, expected.table["null_log_loss"], rtol=1e-5)
    assert "stratified by class" in command(*arguments).stdout
    status, _, error = command(*arguments, "--time", "day", "--groups", "city")
    assert (status, "--time or by --groups" in error) == (2, True)
