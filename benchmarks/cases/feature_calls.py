"""The calls that the ``features`` benchmark times. They read and write files in the current directory."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas
from sklearn import linear_model, metrics

import schuss
from benchmarks.cases.feature_data import COLUMN_NAMES, LAYOUTS, generate_data
from benchmarks.cases.feature_specs import ALPHA, EPOCHS, LEARNING_RATE, TRAINING_SPECS, FeatureSpec
from benchmarks.harness.timing import time_call
from benchmarks.reference.objective import Objective, get_coefficients
from schuss import cli

OPERATIONS = ("update", "update-one", "predict", "predict-one", "predict_proba", "evaluate", "save", "load", "minimize")
PEER_TOLERANCES = (1e-1, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6)
TARGET_GAP = 1e-4
SLOW_PEER_SECONDS = 0.25  # a slower peer is neither tuned further nor timed repeatedly
MINIMIZE_BATCH_SIZE = 64

Call = Callable[[], Any]


class CaseCalls(NamedTuple):
    """schuss's call for each interface, the peers' calls, and the file I/O that a script adds to a peer's call."""

    interfaces: dict[str, Call]
    peers: dict[str, Call]
    peer_io: Call | None = None


class CaseInput:
    """The data and options of one feature, in one layout."""

    def __init__(self, spec: FeatureSpec, row_count: int, layout: str) -> None:
        self.spec = spec
        self.layout = layout
        self.X_dense, targets = generate_data(row_count)
        convert_layout = spec.to_table or LAYOUTS[layout]
        self.X = convert_layout(self.X_dense)
        self.y = targets[spec.target_type]
        self.weight = targets["weight"] if spec.weight_option else None
        self.options = {"alpha": ALPHA, "standardize": False} | spec.options

    @cached_property
    def csv_path(self) -> str:
        """The path of a CSV file with the data. Features with the same data share the file."""
        spec = self.spec
        path = f"{len(self.y)}-{spec.target_type}-{bool(spec.weight_option)}-{id(spec.to_table)}.csv"
        if not os.path.exists(path):
            table = self.X if spec.to_table else pandas.DataFrame(self.X_dense.astype(int), columns=COLUMN_NAMES)
            table.assign(y=self.y, w=self.weight).dropna(axis=1).to_csv(path, index=False)
        return path

    def read_csv(self) -> pandas.DataFrame:
        """Read the CSV file as a peer's script would."""
        return pandas.read_csv(self.csv_path, engine="pyarrow")

    def train_model(self) -> Any:
        """Train through ``schuss.train``."""
        weight_options = {self.spec.weight_option: self.weight} if self.spec.weight_option else {}
        return schuss.train(self.X, self.y, **self.options, **weight_options)

    def fit_estimator(self) -> Any:
        """Train through the scikit-learn estimator interface."""
        is_classification = self.spec.target_type in ("binary", "multiclass")
        estimator_type = schuss.SGDClassifier if is_classification else schuss.SGDRegressor
        shared_names = self.options.keys() & {"loss", "alpha", "l1_ratio", "epsilon", "optimizer", "batch_size"}
        parameters = {name: self.options[name] for name in shared_names} | (self.spec.estimator_parameters or {})
        return estimator_type(**parameters, random_state=0).fit(self.X, self.y, sample_weight=self.weight)

    def run_train_command(self) -> None:
        """Train through the command line, in this process."""
        run_cli("train", self.csv_path, "--target", "y", *self._format_flags())

    def compute_objective(self, model: Any) -> float:
        """Return the reference objective of ``model``, which can also be a tuple ``(coef, intercept)``."""
        options = {name: value for name, value in self.options.items() if name != "standardize"}
        if self.spec.weight_option == "weight":
            options["weight"] = self.weight
        elif self.spec.weight_option == "exposure":
            options["offset"] = np.log(self.weight)
        coef, intercept = model if isinstance(model, tuple) else get_coefficients(model)
        return Objective(self.X_dense, self.y, **options)(coef, intercept)

    def _format_flags(self) -> Iterator[str]:
        """Yield the options as command-line flags."""
        weight_options = {self.spec.weight_option: "w"} if self.spec.weight_option else {}
        for name, value in (self.options | weight_options).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                yield f"--{flag}" if value else f"--no-{flag}"
            elif isinstance(value, list):
                yield f"--{flag}={','.join(map(str, value))}"
            else:
                yield f"--{flag}={value}"


def run_cli(*arguments: str) -> None:
    """Run the schuss command with ``arguments`` in this process, and discard its output."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as stderr:
        exit_status = cli.run_command(arguments)
    assert exit_status == 0, stderr.getvalue()


def build_case_calls(name: str, row_count: int, layout: str) -> CaseCalls:
    """Return the calls for ``name``, from `TRAINING_SPECS` or `OPERATIONS`. Only layout "C" includes the command."""
    if name in TRAINING_SPECS:
        calls = _build_training_calls(CaseInput(TRAINING_SPECS[name], row_count, layout))
    else:
        calls = _build_operation_calls(CaseInput(TRAINING_SPECS["log_loss"], row_count, layout))[name]
    if layout != "C":
        calls.interfaces.pop("command", None)
    return calls


def _build_training_calls(data: CaseInput) -> CaseCalls:
    """Return the calls that train on ``data``."""
    interfaces = {"function": data.train_model, "estimator": data.fit_estimator, "command": data.run_train_command}
    if data.spec.estimator_parameters is None:
        del interfaces["estimator"]
    peers = dict(
        _tune_peer_tolerance(name, partial(fit, data.X, data.y, data.weight), data)
        for name, fit in data.spec.peers.items()
    )
    return CaseCalls(interfaces, peers, data.read_csv)


def _tune_peer_tolerance(name: str, fit_peer: Callable[[float], Any], data: CaseInput) -> tuple[str, Call]:
    """Return the peer's label, and its call at the loosest ``tol`` that is within `TARGET_GAP` of schuss's objective.

    Also assert that schuss is within `TARGET_GAP` of the peer.
    """
    if not data.spec.is_exact:
        return name, partial(fit_peer, 0.0)
    schuss_value = data.compute_objective(data.train_model())
    for tol in PEER_TOLERANCES:
        seconds, model = time_call(partial(fit_peer, tol))
        peer_value = data.compute_objective(model)
        assert schuss_value <= peer_value * (1 + TARGET_GAP), (
            f"schuss's objective, {schuss_value}, exceeds that of {name}, {peer_value}"
        )
        if peer_value <= schuss_value * (1 + TARGET_GAP):
            return name, partial(fit_peer, tol)
        if seconds > SLOW_PEER_SECONDS:
            break
    return f"{name}, gap {peer_value / schuss_value - 1:.0e}", partial(fit_peer, tol)


def _build_operation_calls(data: CaseInput) -> dict[str, CaseCalls]:
    """Return the calls for each of `OPERATIONS`, on a trained logistic model."""
    X = data.X
    y = data.y
    model = data.train_model()
    estimator = data.fit_estimator()
    peer = linear_model.SGDClassifier("log_loss", alpha=ALPHA, max_iter=1, tol=None).fit(X, y)
    model.save("model")
    _dump_atomically(estimator, "estimator")
    _dump_atomically(peer, "peer")
    if data.layout == "C":
        run_cli("train", data.csv_path, "--target", "y", "-o", "table")

    def build_method_calls(
        model_method: str, estimator_method: str, *args: Any, command: Call | None = None, peer_io: Call | None = None
    ) -> CaseCalls:
        interfaces = {
            "function": partial(getattr(model, model_method), *args),
            "estimator": partial(getattr(estimator, estimator_method), *args),
        }
        if command:
            interfaces["command"] = command
        return CaseCalls(interfaces, {"SGDClassifier": partial(getattr(peer, estimator_method), *args)}, peer_io)

    def run_update_command() -> None:
        run_cli("train", data.csv_path, "--update", "table", "-o", "updated")

    def run_predict_command() -> None:
        run_cli("predict", "table", data.csv_path, "-o", "schuss.csv")

    def run_evaluate_command() -> None:
        run_cli("evaluate", "table", data.csv_path)

    def read_and_write_csv() -> None:
        data.read_csv()[["y"]].to_csv("peer.csv", index=False)

    def compute_peer_metrics() -> Any:
        probabilities = peer.predict_proba(X)[:, 1]
        return (
            metrics.log_loss(y, probabilities),
            metrics.accuracy_score(y, probabilities > 0.5),
            metrics.roc_auc_score(y, probabilities),
        )

    return {
        "update": build_method_calls("update", "partial_fit", X, y, command=run_update_command, peer_io=data.read_csv),
        "update-one": build_method_calls("update", "partial_fit", X[:1], y[:1]),
        "predict": build_method_calls("predict", "predict", X, command=run_predict_command, peer_io=read_and_write_csv),
        "predict-one": build_method_calls("predict", "predict", X[:1]),
        "predict_proba": build_method_calls("predict_proba", "predict_proba", X),
        "evaluate": CaseCalls(
            {"function": partial(model.evaluate, X, y), "command": run_evaluate_command},
            {"metrics": compute_peer_metrics},
            data.read_csv,
        ),
        "save": CaseCalls(
            {"function": partial(model.save, "model"), "estimator": partial(_dump_atomically, estimator, "estimator")},
            {"joblib": partial(_dump_atomically, peer, "peer")},
        ),
        "load": CaseCalls(
            {"function": partial(schuss.load, "model"), "estimator": partial(joblib.load, "estimator")},
            {"joblib": partial(joblib.load, "peer")},
        ),
        "minimize": _build_minimize_calls(X, y),
    }


def _dump_atomically(estimator: Any, path: str) -> None:
    """Pickle ``estimator`` with the durability of ``Model.save``: write a temporary file, fsync it, and rename it."""
    with open("temporary", "wb") as file:
        joblib.dump(estimator, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace("temporary", path)


def _build_minimize_calls(X: Any, y: np.ndarray) -> CaseCalls:
    """Return ``schuss.minimize`` and a NumPy Adam loop, on the squared error of a tanh unit."""

    def compute_gradient(params: np.ndarray, X_batch: np.ndarray, y_batch: np.ndarray) -> np.ndarray:
        outputs = np.tanh(X_batch @ params)
        return (outputs - y_batch) * (1 - outputs * outputs) @ X_batch / len(X_batch)

    def minimize_schuss() -> Any:
        return schuss.minimize(
            compute_gradient,
            np.zeros(X.shape[1]),
            (X, y),
            learning_rate=LEARNING_RATE,
            batch_size=MINIMIZE_BATCH_SIZE,
            epochs=EPOCHS,
        )

    def minimize_numpy() -> np.ndarray:
        rng = np.random.default_rng(0)
        step = 0
        params, first_moment, second_moment = np.zeros((3, X.shape[1]))
        for _ in range(EPOCHS):
            permutation = rng.permutation(len(y))
            for start in range(0, len(y), MINIMIZE_BATCH_SIZE):
                step += 1
                row_indices = permutation[start : start + MINIMIZE_BATCH_SIZE]
                gradient = compute_gradient(params, X[row_indices], y[row_indices])
                first_moment = 0.9 * first_moment + 0.1 * gradient
                second_moment = 0.999 * second_moment + 0.001 * gradient * gradient
                denominator = np.sqrt(second_moment / (1 - 0.999**step)) + 1e-8
                params = params - LEARNING_RATE * first_moment / (1 - 0.9**step) / denominator
        return params

    return CaseCalls({"function": minimize_schuss}, {"NumPy": minimize_numpy})
