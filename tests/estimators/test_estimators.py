"""The estimators, against scikit-learn's checks, its own SGD, and exact solvers."""

import copy
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import schuss
from schuss import SGDClassifier, SGDRegressor

REGRESSION_LOSSES = ["squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive"]
MARGIN_LOSSES = ["hinge", "log_loss", "modified_huber", "squared_hinge", "perceptron"]
SHARED_LOSSES = [("SGDRegressor", loss) for loss in REGRESSION_LOSSES]
SHARED_LOSSES += [("SGDClassifier", loss) for loss in MARGIN_LOSSES + REGRESSION_LOSSES]
for_both_estimators = pytest.mark.parametrize("estimator_type", [SGDClassifier, SGDRegressor])


def generate_data(estimator_type, row_count=120, class_count=2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 4))
    y = X @ [1, -1, 0.5, 0] + 0.3 + rng.normal(0, 0.5, row_count)
    return X, y if "Regressor" in str(estimator_type) else np.digitize(y, np.linspace(-2, 2, class_count + 1)[1:-1])


def get_classes_argument(model, y):
    return {"classes": np.unique(y)} if is_classifier(model) else {}


def assert_same_model(actual, expected, tolerance=1e-9):
    for name in ("coef_", "intercept_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=tolerance, atol=tolerance, strict=True)


@parametrize_with_checks([SGDClassifier(), SGDRegressor(), SGDClassifier(loss="log_loss")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@for_both_estimators
def test_feature_names_are_stored_and_checked(estimator_type):
    check_dataframe_column_names_consistency(estimator_type.__name__, estimator_type())


@for_both_estimators
def test_defaults_match_scikit_learn_except_learning_rate_and_tol(estimator_type):
    expected = getattr(linear_model, estimator_type.__name__)().get_params()
    actual = estimator_type().get_params()
    changed = {name: actual[name] for name in expected if actual[name] != expected[name]}
    assert changed == {"learning_rate": "auto", "eta0": None, "power_t": None, "tol": 1e-4}


@pytest.mark.parametrize(("name", "loss"), SHARED_LOSSES)
@pytest.mark.parametrize("learning_rate", ["constant", "optimal", "invscaling", "adaptive"])
def test_explicit_schedules_match_scikit_learn(name, loss, learning_rate):
    X, y = generate_data(name)
    for extra_options in ({}, {"penalty": None}, {"average": 50}, {"fit_intercept": False}):
        options = {
            "loss": loss,
            "learning_rate": learning_rate,
            "alpha": 0.05,
            "max_iter": 4,
            "tol": None,
            "shuffle": False,
        }
        actual, expected = (
            getattr(library, name)(**options, **extra_options).fit(X / 2, y) for library in (schuss, linear_model)
        )
        assert_same_model(actual, expected)
        assert (actual.n_iter_, actual.t_) == (expected.n_iter_, expected.t_)


@pytest.mark.parametrize("learning_rate", ["pa1", "pa2"])
@pytest.mark.parametrize("penalty", ["l2", None])
@pytest.mark.parametrize(("estimator_type", "class_count"), [(SGDRegressor, 0), (SGDClassifier, 2), (SGDClassifier, 3)])
def test_passive_aggressive_matches_scikit_learn(learning_rate, penalty, estimator_type, class_count):
    X, y = generate_data(estimator_type, class_count=class_count)
    options = {
        "loss": estimator_type.passive_aggressive_loss,
        "learning_rate": learning_rate,
        "eta0": 0.3,
        "penalty": penalty,
        "alpha": 0.01,
    }
    options |= {"max_iter": 3, "tol": None, "shuffle": False}
    assert_same_model(
        estimator_type(**options).fit(X, y), getattr(linear_model, estimator_type.__name__)(**options).fit(X, y)
    )


@for_both_estimators
@pytest.mark.parametrize("setting", [{"eta0": 0.02}, {"power_t": 0.3}, {"average": True}])
def test_step_parameter_selects_default_schedule(estimator_type, setting):
    X, y = generate_data(estimator_type)
    options = {"max_iter": 3, "tol": None, "shuffle": False} | setting
    assert_same_model(
        estimator_type(**options).fit(X, y), getattr(linear_model, estimator_type.__name__)(**options).fit(X, y)
    )


@pytest.mark.parametrize("learning_rate", ["constant", "adaptive"])
def test_stopping_epoch_matches_scikit_learn(learning_rate):
    X, y = generate_data(SGDRegressor)
    options = {"learning_rate": learning_rate, "tol": 1e-3, "penalty": None, "shuffle": False}
    actual = SGDRegressor(**options).fit(X, y)
    expected = linear_model.SGDRegressor(**options).fit(X, y)
    assert actual.n_iter_ == expected.n_iter_ == len(actual.history_["loss"])
    assert_same_model(actual, expected)


@for_both_estimators
def test_partial_fit_matches_scikit_learn_through_pickling_and_changes(estimator_type):
    X, y = generate_data(estimator_type)
    models = [
        getattr(library, estimator_type.__name__)(learning_rate="invscaling", shuffle=False)
        for library in (schuss, linear_model)
    ]
    changes = [
        lambda model: None,
        lambda model: None,
        lambda model: model.set_params(eta0=0.1),
        lambda model: model.set_params(alpha=0.5),
        lambda model: np.multiply(model.coef_, 2, out=model.coef_),
        lambda model: None,
    ]
    for change, rows in zip(changes, np.split(np.arange(120), [1, 30, 60, 61, 90]), strict=True):
        for model in models:
            change(model)
            model.partial_fit(X[rows], y[rows], **get_classes_argument(model, y))
        models = pickle.loads(pickle.dumps(models))
        assert_same_model(*models)


def test_defaults_find_optimum_on_unscaled_data():
    rng = np.random.default_rng(0)
    X = np.c_[rng.uniform(2e3, 2e4, 500), rng.integers(1, 11, 500), rng.integers(1900, 2011, 500)]
    y = X @ [3, 2e4, 500] - 9e5 + rng.normal(0, 1e4, 500)
    model = SGDRegressor().fit(X, y)
    assert_allclose(model.coef_, linear_model.Ridge(alpha=1e-4 * 500).fit(X, y).coef_, rtol=1e-6)
    assert model.converged_
    assert model.gap_ <= 1e-4


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3}])
def test_multiclass_log_loss_is_multinomial(class_weight):
    X, y = generate_data(SGDClassifier, class_count=3)
    total_weight = len(y) + (2 * np.sum(y == 0) if isinstance(class_weight, dict) else 0)
    reference = linear_model.LogisticRegression(C=100 / total_weight, class_weight=class_weight, tol=1e-10).fit(X, y)
    model = SGDClassifier("log_loss", alpha=0.01, class_weight=class_weight).fit(X, y)
    assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("actual", "reference"),
    [
        (SGDRegressor("poisson"), linear_model.PoissonRegressor(alpha=1e-4, tol=1e-10)),
        (SGDRegressor("tweedie", power=1.3), linear_model.TweedieRegressor(power=1.3, alpha=1e-4, tol=1e-10)),
        (
            SGDRegressor("quantile", quantile=0.8, penalty=None, tol=0),
            linear_model.QuantileRegressor(quantile=0.8, alpha=0),
        ),
        (SGDRegressor(penalty="elasticnet", alpha=0.1), linear_model.ElasticNet(0.1, l1_ratio=0.15, tol=1e-10)),
    ],
)
def test_extra_losses_and_penalties_match_exact_solvers(actual, reference):
    X, y = generate_data(SGDRegressor, 121)
    assert_allclose(actual.fit(X, np.exp(y / 2)).predict(X), reference.fit(X, np.exp(y / 2)).predict(X), atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"optimizer": "adam"}, {"optimizer": schuss.Adam(), "eta0": 0.05}, {"batch_size": 8}]
)
def test_first_order_optimizers_fit_and_continue(options):
    X, y = generate_data(SGDRegressor)
    model = SGDRegressor(random_state=0, **options).fit(X, y)
    best = SGDRegressor().fit(X, y).score(X, y)
    assert model.score(X, y) > best - 0.01
    assert model.partial_fit(X, y).score(X, y) > best - 0.01


def test_early_stopping_restores_best_epoch():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    y = rng.random(3000) < expit(X @ [1.5, -1, 0.5] - 5)
    options = {"learning_rate": "constant", "eta0": 0.2, "early_stopping": True, "random_state": 0}
    model = SGDClassifier("log_loss", **options).fit(X, y)
    best = int(model.history_["validation_loss"].argmin()) + 1
    assert best < model.n_iter_
    assert_same_model(model, SGDClassifier("log_loss", max_iter=best, tol=None, **options).fit(X, y))
    assert log_loss(y, model.predict_proba(X)) < log_loss(y, np.full(3000, y.mean()))


def test_warnings_and_errors_subclass_scikit_learn_types():
    X, y = generate_data(SGDClassifier)
    with pytest.warns(ConvergenceWarning, match="max_iter") as caught:
        assert not SGDClassifier(max_iter=1).fit(X, y).converged_
    assert [warning.filename for warning in caught] == [__file__]
    assert issubclass(caught[0].category, schuss.ConvergenceWarning)
    with pytest.warns(ConvergenceWarning, match="worse than a constant"):
        SGDRegressor(eta0=0.01).fit(X * 1000, y)
    for invalid in ({"alpha": -1}, {"loss": "log"}, {"loss": "poisson"}, {"penalty": "none"}, {"max_iter": 1.5}):
        with pytest.raises(ValueError, match=next(iter(invalid))) as error:
            SGDClassifier(**invalid).fit(X, y)
        assert isinstance(error.value, TypeError)


@pytest.mark.parametrize("make_random_state", [int, np.int64, np.random.RandomState, np.random.default_rng])
def test_every_random_state_type_is_reproducible(make_random_state):
    X, y = generate_data(SGDRegressor)
    first, repeated, reseeded = (
        SGDRegressor(eta0=0.1, early_stopping=True, random_state=make_random_state(seed)).fit(X, y)
        for seed in (1, 1, 2)
    )
    assert_array_equal(first.coef_, repeated.coef_)
    assert not np.array_equal(first.coef_, reseeded.coef_)


def test_verbose_prints_each_epoch(capsys):
    X, y = generate_data(SGDClassifier)
    epoch_count = SGDClassifier(verbose=1).fit(X, y).n_iter_
    SGDClassifier(verbose=1).partial_fit(X, y, [0, 1])
    assert capsys.readouterr().out.count("-- Epoch") == epoch_count + 1


def test_warm_start_resumes_and_does_not_mutate_inputs():
    X, y = generate_data(SGDClassifier)
    model = SGDClassifier("log_loss", warm_start=True).fit(X, y)
    cold_epoch_count = model.n_iter_
    coef = model.coef_
    original_coef = model.coef_.copy()
    assert model.fit(X, y).n_iter_ < cold_epoch_count
    SGDClassifier(eta0=1.0).fit(X, y, coef_init=coef)
    assert_array_equal(coef, original_coef)


@pytest.mark.parametrize(("estimator_type", "class_count"), [(SGDRegressor, 0), (SGDClassifier, 2), (SGDClassifier, 3)])
@pytest.mark.parametrize("to_storage", [np.array, sparse.csr_array])
def test_shapes_and_dtypes_match_scikit_learn(estimator_type, class_count, to_storage):
    X, y = generate_data(estimator_type, class_count=class_count)
    X = to_storage(X.astype(np.float32))
    expected = getattr(linear_model, estimator_type.__name__)().fit(X, y)
    for actual in (estimator_type().fit(X, y), estimator_type().partial_fit(X, y, **get_classes_argument(expected, y))):
        method = "decision_function" if class_count else "predict"
        for get_output in (
            lambda model: model.coef_,
            lambda model: model.intercept_,
            lambda model: model.predict(X),
            lambda model, method_name=method: getattr(model, method_name)(X),
        ):
            assert (get_output(actual).shape, get_output(actual).dtype) == (
                get_output(expected).shape,
                get_output(expected).dtype,
            )
        before = getattr(actual, method)(X)
        assert_allclose(getattr(actual.sparsify(), method)(X), before, atol=1e-5)
        assert actual.densify().coef_.shape == expected.coef_.shape


def test_probabilities_are_finite_at_extreme_scores():
    model = SGDClassifier("log_loss")
    model.coef_ = np.array([[-1000.0], [-800], [-900]])
    model.intercept_ = np.zeros(3)
    model.classes_ = np.arange(3)
    assert_allclose(model.predict_proba([[1]]), [[0, 1, 0]], atol=1e-40)
    assert_allclose(model.predict_log_proba([[1]]), [[-200, 0, -100]])


@for_both_estimators
def test_fast_validation_rejects_invalid_input(estimator_type):
    X, y = generate_data(estimator_type)
    with pytest.raises(NotFittedError):
        estimator_type().predict(X)
    model = estimator_type().partial_fit(X, y, **get_classes_argument(estimator_type(), y))
    before = copy.deepcopy(model)
    for invalid in (X[:1] * np.nan, X[:1] * np.inf, X[:1, :3].copy(), X[:0], X[0], sparse.csr_array(X[:1] * np.nan)):
        for call in (model.predict, lambda data: model.partial_fit(data, y[:1])):
            with pytest.raises(ValueError, match=r"NaN|infinity|features|sample"):
                call(invalid)
    for arguments in ((X[:1], [np.nan]), (X[:2], y[:1]), (X[:1], ["no"]), (X[:1] * 1e200, y[:1])):
        with pytest.raises(ValueError, match=r"target|overflow"):
            model.partial_fit(*arguments)
    assert_same_model(model.partial_fit(X[:1], y[:1]), before.partial_fit(X[:1], y[:1]), 0)
    with pytest.warns(UserWarning, match="feature names"):
        estimator_type().fit(pd.DataFrame(X, columns=list("abcd")), y).predict(X)


@for_both_estimators
def test_data_frame_names_are_stored_checked_and_reset(estimator_type):
    X, y = generate_data(estimator_type)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(d=np.rint(X[:, 3]).astype(int))
    model = estimator_type(random_state=0).fit(frame, pd.Series(y))
    assert (model.feature_names_in_.dtype, model.feature_names_in_.tolist()) == (object, list("abcd"))
    validated = estimator_type(random_state=0).fit(frame.astype({"d": "Int64"}), list(y))
    assert_same_model(model, validated, 0)
    np.testing.assert_allclose(model.predict(frame), validated.predict(frame.astype({"d": "Int64"})))
    for invalid_frame in (frame[list("bacd")], frame.assign(a=np.nan)):
        with pytest.raises(ValueError, match=r"same order|NaN"):
            model.predict(invalid_frame)
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize("invalid", [np.nan, np.inf])
@pytest.mark.parametrize(
    "options", [{}, {"eta0": 0.1}, {"learning_rate": "pa1"}, {"loss": "perceptron"}, {"early_stopping": True}]
)
def test_fit_rejects_nonfinite_value_in_any_row(options, invalid):
    X, y = generate_data(SGDClassifier)
    for row in range(12):
        corrupted_X = X.copy()
        corrupted_X[row, 1] = invalid
        for weight in (None, np.arange(len(y)) != row):
            with pytest.raises(ValueError, match=r"NaN|infinity"):
                SGDClassifier(**options, random_state=0).fit(corrupted_X, y, sample_weight=weight)


def test_pipelines_searches_and_metadata_routing():
    X, y = generate_data(SGDClassifier, 200)
    weight = 1 + 9 * y
    with sklearn.config_context(enable_metadata_routing=True):
        model = SGDClassifier("log_loss").set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), model)
        search = GridSearchCV(pipeline, {"sgdclassifier__alpha": [1e-3, 100]}, cv=2, n_jobs=2, error_score="raise")
        search.fit(X, y, sample_weight=weight)
    direct = SGDClassifier("log_loss", alpha=1e-3).fit(StandardScaler().fit_transform(X), y, sample_weight=weight)
    assert_same_model(search.best_estimator_[-1], direct, 1e-6)
    assert CalibratedClassifierCV(SGDClassifier(), cv=2).fit(X, y).score(X, y) > 0.85
    selector = SelectFromModel(SGDRegressor(penalty="l1", alpha=0.15)).fit(*generate_data(SGDRegressor))
    assert selector.get_support().tolist() == [True, True, True, False]


@pytest.mark.parametrize("options", [{}, {"learning_rate": "adaptive"}, {"loss": "huber", "average": True}])
@pytest.mark.parametrize("uses_partial_fit", [False, True])
def test_memory_mapped_model_continues_like_original(tmp_path, options, uses_partial_fit):
    X, y = generate_data(SGDClassifier)
    model = SGDClassifier(random_state=0, **options)
    joblib.dump(model.partial_fit(X, y, [0, 1]) if uses_partial_fit else model.fit(X, y), tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    assert_same_model(loaded.partial_fit(X, y), model.partial_fit(X, y), 0)


@pytest.mark.parametrize("loss", ["squared_error", "epsilon_insensitive"])
def test_float32_is_not_used_when_it_would_invalidate_certificate(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    y = X.sum(axis=1) + rng.normal(0, 0.01, 2000)
    model = schuss.SGDRegressor(loss=loss, epsilon=0, random_state=0)
    assert model.fit(X.astype(np.float32), y + rng.normal(size=2000)).coef_.dtype == np.float32
    shifted_X = np.float32(X + np.array([0, 0, 1e5]))
    errors = [np.abs(model.fit(data, y).predict(data) - y).mean() for data in (shifted_X.astype(float), shifted_X)]
    assert model.converged_
    assert errors[1] == pytest.approx(errors[0], rel=1e-3)


@for_both_estimators
def test_negative_power_t_is_rejected_as_in_scikit_learn(estimator_type):
    for estimator in (estimator_type, getattr(linear_model, estimator_type.__name__)):
        with pytest.raises(ValueError, match="power_t"):
            estimator(power_t=-0.1).fit(*generate_data(estimator_type))
