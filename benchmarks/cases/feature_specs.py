"""The training features that the ``features`` benchmark times: each one's options and closest peers."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas
from scipy import optimize, sparse
from sklearn import linear_model
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC, LinearSVR

from benchmarks.cases.feature_data import COLUMN_COUNT, generate_data, to_categorical_table, to_text_table
from benchmarks.peers import optimizers

ALPHA = 1e-3
ELASTIC_NET_ALPHA = 0.02
ALPHA_GRID = np.geomspace(1, 1e-4, 5).tolist()
EPSILON = 0.5
EPOCHS = 5
LEARNING_RATE = 1e-3

Peers = dict[str, Callable[..., Any]]
"""Peer name -> a function of ``(X, y, weight, tol)`` that returns an estimator or ``(coef, intercept)``."""


class FeatureSpec(NamedTuple):
    """The options of ``schuss.train`` for one feature, and its peers."""

    target_type: str  # a key of the targets from `generate_data`
    options: dict[str, Any]
    peers: Peers
    # The estimator parameters that differ from ``options``, or None if the estimators lack the feature.
    estimator_parameters: dict[str, Any] | None = {}  # noqa: RUF012 - never mutated
    is_exact: bool = True  # the peers minimize the same objective, so their ``tol`` is tuned to reach its minimum
    weight_option: str | None = None  # "weight" or "exposure"
    to_table: Callable[[np.ndarray], pandas.DataFrame] | None = None


def _build_logistic_peers(*solvers: str, alpha: float = ALPHA, **parameters: Any) -> Peers:
    """Return ``LogisticRegression`` with each of ``solvers``, by default L-BFGS and Newton-Cholesky."""

    def fit_logistic(solver: str, X: Any, y: Any, weight: Any, tol: float) -> Any:
        total_weight = len(y) if weight is None else weight.sum()
        C = 1 / (alpha * total_weight) if alpha else np.inf
        model = linear_model.LogisticRegression(C=C, solver=solver, tol=tol, max_iter=300, **parameters)
        return model.fit(X, y, weight)

    return {solver: partial(fit_logistic, solver) for solver in solvers or ("lbfgs", "newton-cholesky")}


def _build_liblinear_peers(estimator_type: Any, loss_scale: float = 1.0, **parameters: Any) -> Peers:
    """Return a liblinear estimator. ``loss_scale`` is the ratio of schuss's loss to liblinear's."""

    def fit_liblinear(X: Any, y: Any, _weight: Any, tol: float) -> Any:
        C = loss_scale / (ALPHA * len(y))
        return estimator_type(C=C, tol=10 * tol, intercept_scaling=5, random_state=0, **parameters).fit(X, y)

    return {"liblinear": fit_liblinear}


def _build_ridge_peers(alpha_scale: float) -> Peers:
    """Return ``Ridge``. ``alpha_scale`` is 0.5 for the squared error and 1 for half the squared error."""

    def fit_ridge(X: Any, y: Any, _weight: Any, tol: float) -> Any:
        return linear_model.Ridge(alpha_scale * ALPHA * len(y), tol=tol).fit(X, y)

    return {"Ridge": fit_ridge}


def _build_tweedie_peers(power: float) -> Peers:
    """Return ``TweedieRegressor`` with both of its solvers. An exposure becomes a weight on the rate."""

    def fit_tweedie(solver: str, X: Any, y: Any, exposure: Any, tol: float) -> Any:
        alpha = ALPHA if exposure is None else ALPHA / exposure.mean()
        model = linear_model.TweedieRegressor(power=power, alpha=alpha, solver=solver, tol=tol)
        return model.fit(X, y if exposure is None else y / exposure, exposure)

    return {solver: partial(fit_tweedie, solver) for solver in ("lbfgs", "newton-cholesky")}


def _build_lbfgs_peers(evaluate_loss: Callable[[Any, Any], tuple[Any, Any]]) -> Peers:
    """Return SciPy's L-BFGS for a loss that no library has. ``evaluate_loss(scores, y)`` also returns derivatives."""

    def compute_value_and_gradient(params: np.ndarray, X: Any, y: Any) -> tuple[float, np.ndarray]:
        coef = params[:-1]
        losses, derivatives = evaluate_loss(X @ coef + params[-1], y)
        value = losses.mean() + ALPHA / 2 * coef @ coef
        gradient = np.append(derivatives @ X / len(y) + ALPHA * coef, derivatives.mean())
        return value, gradient

    def fit_lbfgs(X: Any, y: Any, _weight: Any, tol: float) -> Any:
        initial_params = np.zeros(COLUMN_COUNT + 1)
        result = optimize.minimize(
            compute_value_and_gradient, initial_params, args=(X, y), method="L-BFGS-B", jac=True, options={"gtol": tol}
        )
        return result.x[:-1], result.x[-1]

    return {"SciPy L-BFGS": fit_lbfgs}


def _evaluate_huber(scores: Any, y: Any) -> tuple[Any, Any]:
    """Return the Huber losses and their derivatives."""
    derivatives = np.clip(scores - y, -EPSILON, EPSILON)
    return derivatives * (scores - y - derivatives / 2), derivatives


def _evaluate_modified_huber(scores: Any, y: Any) -> tuple[Any, Any]:
    """Return the modified Huber losses and their derivatives, for ``y`` in {0, 1}."""
    slack = 1 - (2 * y - 1) * scores
    clipped = np.clip(slack, 0, 2)
    return clipped * (2 * slack - clipped), (2 - 4 * y) * clipped


def _build_elastic_net_spec(l1_ratio: float) -> FeatureSpec:
    """Return least squares with an elastic-net penalty, against coordinate descent."""

    def fit_elastic_net(X: Any, y: Any, _weight: Any, tol: float) -> Any:
        precompute = not sparse.issparse(X)
        return linear_model.ElasticNet(ELASTIC_NET_ALPHA, l1_ratio=l1_ratio, precompute=precompute, tol=tol).fit(X, y)

    options = {"loss": "squared_error", "alpha": ELASTIC_NET_ALPHA, "l1_ratio": l1_ratio}
    return FeatureSpec("real", options, {"ElasticNet": fit_elastic_net}, {"penalty": "elasticnet"})


def _build_sgd_spec(loss: str, extra_options: dict[str, Any], extra_parameters: dict[str, Any]) -> FeatureSpec:
    """Return SGD at batch size 1 with ``extra_options``, against ``SGDClassifier`` with ``extra_parameters``."""
    options = {"loss": loss, "optimizer": "sgd", "batch_size": 1, "learning_rate": LEARNING_RATE, "epochs": EPOCHS}
    parameters = {"learning_rate": "constant", "eta0": LEARNING_RATE, "max_iter": EPOCHS, "tol": None}
    parameters |= extra_parameters

    def fit_sgd(X: Any, y: Any, *_: Any) -> Any:
        return linear_model.SGDClassifier(loss, alpha=ALPHA, **parameters).fit(X, y)

    return FeatureSpec("binary", options | extra_options, {"SGDClassifier": fit_sgd}, parameters, is_exact=False)


def _build_optimizer_spec(optimizer: str) -> FeatureSpec:
    """Return a first-order ``optimizer`` on the mean squared error, against NumPy and JAX."""

    @functools.cache  # JAX compiles once per input size
    def get_peer_calls(row_count: int) -> dict[str, Callable[[], Any]]:
        X, targets = generate_data(row_count)
        return optimizers.build_peer_calls(X, targets["real"], optimizer, EPOCHS)

    def fit_peer(library: str, X: Any, y: Any, *_: Any) -> Any:
        return get_peer_calls(len(y))[library]()

    peers = {library: partial(fit_peer, library) for library in ("NumPy", "JAX")}
    options = {
        "loss": "mse",
        "alpha": 0,
        "optimizer": optimizer,
        "learning_rate": optimizers.LEARNING_RATE,
        "epochs": EPOCHS,
        "batch_size": "all" if optimizer == "gd" else optimizers.BATCH_SIZE,
    }
    parameters = {"learning_rate": "constant", "eta0": optimizers.LEARNING_RATE, "max_iter": EPOCHS, "tol": None}
    return FeatureSpec("real", options, peers, parameters, is_exact=False)


def _build_pipeline_spec(peer_name: str, transformer: Any, to_table: Any = None) -> FeatureSpec:
    """Return schuss's defaults, against ``transformer`` followed by scikit-learn's default logistic regression."""

    def fit_pipeline(X: Any, y: Any, *_: Any) -> Any:
        return make_pipeline(transformer, linear_model.LogisticRegression()).fit(X, y)

    options = {"alpha": "auto", "standardize": True}
    peers = {peer_name: fit_pipeline}
    return FeatureSpec("binary", options, peers, estimator_parameters=None, is_exact=False, to_table=to_table)


def _fit_logistic_path(X: Any, y: Any, *_: Any) -> Any:
    """Cross-validate `ALPHA_GRID` with scikit-learn."""
    Cs = [1 / (alpha * len(y)) for alpha in ALPHA_GRID]
    return linear_model.LogisticRegressionCV(Cs=Cs, solver="newton-cholesky", scoring="neg_log_loss").fit(X, y)


TRAINING_SPECS = {
    "defaults": _build_pipeline_spec("scaler, lbfgs", StandardScaler()),
    "mse": FeatureSpec("real", {"loss": "mse"}, _build_ridge_peers(0.5)),
    "squared_error": FeatureSpec("real", {"loss": "squared_error"}, _build_ridge_peers(1)),
    "log_loss": FeatureSpec("binary", {"loss": "log_loss"}, _build_logistic_peers()),
    "hinge": FeatureSpec("binary", {"loss": "hinge"}, _build_liblinear_peers(LinearSVC, loss="hinge")),
    "squared_hinge": FeatureSpec("binary", {"loss": "squared_hinge"}, _build_liblinear_peers(LinearSVC)),
    "modified_huber": FeatureSpec("binary", {"loss": "modified_huber"}, _build_lbfgs_peers(_evaluate_modified_huber)),
    "perceptron": _build_sgd_spec("perceptron", {}, {}),
    "huber": FeatureSpec("real", {"loss": "huber", "epsilon": EPSILON}, _build_lbfgs_peers(_evaluate_huber)),
    "epsilon_insensitive": FeatureSpec(
        "real", {"loss": "epsilon_insensitive", "epsilon": EPSILON}, _build_liblinear_peers(LinearSVR, epsilon=EPSILON)
    ),
    "squared_epsilon_insensitive": FeatureSpec(
        "real",
        {"loss": "squared_epsilon_insensitive", "epsilon": EPSILON},
        _build_liblinear_peers(LinearSVR, loss="squared_epsilon_insensitive", dual=False, epsilon=EPSILON),
    ),
    "quantile": FeatureSpec("real", {"loss": "quantile"}, _build_liblinear_peers(LinearSVR, loss_scale=0.5)),
    "poisson": FeatureSpec("count", {"loss": "poisson"}, _build_tweedie_peers(1)),
    "gamma": FeatureSpec("positive", {"loss": "gamma"}, _build_tweedie_peers(2)),
    "tweedie": FeatureSpec("count", {"loss": "tweedie"}, _build_tweedie_peers(1.5)),
    "unpenalised": FeatureSpec("binary", {"loss": "log_loss", "alpha": 0}, _build_logistic_peers(alpha=0)),
    "lasso": _build_elastic_net_spec(1.0),
    "elastic-net": _build_elastic_net_spec(0.5),
    "l1-logistic": FeatureSpec(
        "binary",
        {"loss": "log_loss", "l1_ratio": 1},
        _build_logistic_peers("liblinear", l1_ratio=1, intercept_scaling=5),
        estimator_parameters={"penalty": "l1"},
    ),
    "alpha-path": FeatureSpec(
        "binary",
        {"loss": "log_loss", "alpha": ALPHA_GRID},
        {"LogisticRegressionCV": _fit_logistic_path},
        estimator_parameters=None,
        is_exact=False,
    ),
    "weights": FeatureSpec("binary", {"loss": "log_loss"}, _build_logistic_peers(), weight_option="weight"),
    "exposure": FeatureSpec(
        "count", {"loss": "poisson"}, _build_tweedie_peers(1), estimator_parameters=None, weight_option="exposure"
    ),
    "softmax": FeatureSpec("multiclass", {"loss": "log_loss"}, _build_logistic_peers()),
    "one-against-rest": FeatureSpec("multiclass", {"loss": "squared_hinge"}, _build_liblinear_peers(LinearSVC)),
    "validation": _build_sgd_spec(
        "log_loss",
        {"validation": 0.1, "patience": EPOCHS},
        {"early_stopping": True, "tol": 1e-9, "n_iter_no_change": EPOCHS},
    ),
    "average": _build_sgd_spec("log_loss", {"average": True}, {"average": True}),
    "sgd-by-row": _build_sgd_spec("log_loss", {}, {}),
    **{optimizer: _build_optimizer_spec(optimizer) for optimizer in optimizers.OPTIMIZERS},
    "text": _build_pipeline_spec("tf-idf, lbfgs", make_column_transformer((TfidfVectorizer(), "note")), to_text_table),
    "categories": _build_pipeline_spec("one-hot, lbfgs", OneHotEncoder(), to_categorical_table),
}
