"""Inputs on which other SGD libraries are known to fail, each with the expected result."""

import _thread
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.metrics import log_loss
from textbook import OPTIMIZERS, generate_data, stack_parameters

import schuss

for_auto_and_adam = pytest.mark.parametrize("optimizer", ["auto", "adam"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_unscaled_features_give_the_least_squares_fit(rng):
    X = np.c_[rng.uniform(2e3, 2e4, 500), rng.integers(1, 11, 500), rng.integers(1900, 2011, 500)]
    y = X @ [3, 2e4, 500] - 9e5 + rng.normal(0, 1e4, 500)
    model = schuss.train(X, y)
    X_rescaled = X * [1e-6, 1, 1e5] + [0, 1e6, -7]
    assert model.evaluate(X, y)["r2"] == pytest.approx(0.9733, abs=5e-5)
    assert_allclose(schuss.train(X_rescaled, y).predict(X_rescaled), model.predict(X), rtol=1e-7)


def test_fit_worse_than_the_null_model_is_reported():
    X, y = generate_data()
    model = schuss.train(X, y + 100, learning_rate=1e-6, epochs=2, standardize=False)
    assert not model.converged
    assert "worse than a constant" in model.stop_reason


@pytest.mark.parametrize("factor", [1e-3, 1, 1e6])
def test_coefficients_scale_with_the_target(rng, factor):
    X = rng.normal(size=(100, 3))
    y = X @ [1, -2, 3] + rng.normal(0, 0.1, 100)
    assert_allclose(schuss.train(X, y * factor).coef / factor, [0.9985, -2.0132, 2.9843], atol=5e-5)


def test_sparse_fit_has_the_dense_intercept(rng):
    X = (rng.random((500, 20)) < 0.1) * 1.0
    y = X @ rng.normal(size=20) + 10 + rng.normal(0, 0.1, 500)
    model = schuss.train(sparse.csr_matrix(X), y)
    assert model.intercept == pytest.approx(10.0056, abs=5e-5)
    assert_allclose(stack_parameters(model), stack_parameters(schuss.train(X, y)), rtol=1e-9)


@for_auto_and_adam
def test_zero_weight_equals_dropping_the_row(optimizer):
    X, y = generate_data()
    mask = np.arange(90) % 2 == 0
    weighted = schuss.train(X, np.where(mask, y, 1e9), weight=mask * 1.0, optimizer=optimizer)
    assert_allclose(
        stack_parameters(weighted), stack_parameters(schuss.train(X[mask], y[mask], optimizer=optimizer)), rtol=1e-9
    )
    with pytest.raises(schuss.DataError, match="cannot be negative"):
        schuss.train(X, y, weight=mask - 0.5)


@pytest.mark.parametrize("loss", ["mse", "log_loss"])
@pytest.mark.parametrize("optimizer", ["auto", "gd"])
def test_integer_weights_equal_repeated_rows_at_any_scale(rng, optimizer, loss):
    X, y = generate_data(loss)
    counts = rng.integers(1, 5, 90)
    options = {"alpha": 0.1, "optimizer": optimizer, "epochs": 300}
    repeated = stack_parameters(schuss.train(X.repeat(counts, axis=0), y.repeat(counts), **options))
    for factor in (1, 1000):
        assert_allclose(stack_parameters(schuss.train(X, y, weight=counts * factor, **options)), repeated, rtol=1e-7)


def test_balanced_class_weights_give_the_weighted_optimum(rng):
    X = rng.normal(size=(2000, 3))
    y = rng.random(2000) < expit(X @ [1.5, -1, 0.5] - 5)
    model = schuss.train(X, y, class_weight="balanced", alpha=1e-4, standardize=False)
    weight = np.where(y, 1 / y.sum(), 1 / (~y).sum())
    assert log_loss(y, model.predict_proba(X), sample_weight=weight) == pytest.approx(0.3234, abs=5e-5)
    assert_allclose(model.coef, [1.9933, -1.4459, 0.5298], atol=5e-5)


@pytest.mark.parametrize("options", [{"alpha": 1e-4}, {"alpha": 1e-6}, {"optimizer": "adam", "average": True}])
def test_weak_penalty_reaches_the_optimal_loss(rng, options):
    X = rng.normal(size=(300, 4))
    y = rng.random(300) < expit(X @ [1, -1, 0.5, 0])
    model = schuss.train(X, y, standardize=False, **{"alpha": 1e-4} | options)
    assert log_loss(y, model.predict_proba(X)) == pytest.approx(0.5075, abs=5e-5 if "alpha" in options else 1e-3)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "options",
    [*({"optimizer": name} for name in OPTIMIZERS), {"optimizer": "sgd", "batch_size": 3, "average": 50}],
    ids=str,
)
def test_updates_after_save_and_load_are_bitwise_reproducible(tmp_path, options, storage):
    X, y = generate_data("log_loss", density=0.5)
    X = storage(X)
    model = schuss.train(X, y, epochs=1, **options)
    for _ in range(4):
        model.save(tmp_path / "model")
        model = schuss.load(tmp_path / "model").update(X, y)
    uninterrupted = schuss.train(X, y, epochs=5, **options)
    assert_array_equal(stack_parameters(model), stack_parameters(uninterrupted))
    assert_array_equal(model.history["step"], uninterrupted.history["step"])


def test_l1_recovers_the_true_support(rng):
    X = rng.normal(size=(400, 30))
    y = X[:, :3] @ [2, -3, 1.5] + rng.normal(0, 0.5, 400)
    options = {"l1_ratio": 1, "alpha": 0.1, "loss": "squared_error", "standardize": False}
    for storage in (np.asarray, sparse.csr_array):
        coef = schuss.train(storage(X), y, **options).coef
        assert_allclose(coef[:3], [1.9619, -2.8925, 1.3943], atol=5e-5)
        assert not coef[3:].any()
    streamed = schuss.train(X[:100], y[:100], **options)
    for start in list(range(0, 400, 100)) * 10:
        streamed.update(X[start : start + 100], y[start : start + 100])
    assert_array_equal(np.flatnonzero(streamed.coef), [0, 1, 2])
    assert_array_equal(np.flatnonzero(schuss.train(X, y, optimizer="sgd", average=True, **options).coef), [0, 1, 2])


def test_early_stopping_on_rare_positives_beats_the_base_rate(rng):
    X = rng.normal(size=(6000, 5))
    y = rng.random(6000) < expit(X @ [1, -1, 0.5, 0, 0] - 4.4)
    model = schuss.train(X[:3000], y[:3000], optimizer="sgd", validation=0.2, patience=3)
    assert model.evaluate(X[3000:], y[3000:])["log_loss"] < 0.9 * log_loss(y[3000:], np.full(3000, y.mean()))


def test_extreme_scores_give_finite_log_probabilities():
    start = np.zeros((3, 1)), [-1000, -800, -900]
    model = schuss.train([[0], [1], [2]], ["a", "b", "c"], initial=start, learning_rate=1e-12, epochs=1)
    assert_allclose(model.predict_proba([[1]]), [[0, 1, 0]], atol=1e-40)
    assert_allclose(model.predict_log_proba([[1]]), [[-200, 0, -100]], atol=1e-6)
    assert model.predict([[1]]).tolist() == ["b"]


def test_chunks_may_differ_in_dtype_and_storage():
    X, y = generate_data()
    X = X.astype(np.float32)
    options = {"learning_rate": 0.01, "batch_size": 1, "epochs": 1}
    X_int64 = sparse.csr_array(X.astype(float))
    X_int64.indices = X_int64.indices.astype(np.int64)
    X_int64.indptr = X_int64.indptr.astype(np.int64)
    mixed = schuss.train(X, y, **options).update(X.astype(float), y).update(X_int64, y)
    assert_allclose(
        stack_parameters(mixed), stack_parameters(schuss.train(X.astype(float), y, **options | {"epochs": 3})), 1e-5
    )


@for_auto_and_adam
@pytest.mark.parametrize("standardize", [True, False])
def test_inputs_are_not_mutated(optimizer, standardize):
    X, y = generate_data()
    inputs = [X, y, np.linspace(1, 2, 90), np.linspace(0, 1, 90), np.ones(5), np.ones(1)]
    before = [array.copy() for array in inputs]
    options = {"weight": inputs[2], "offset": inputs[3]}
    model = schuss.train(X, y, initial=tuple(inputs[4:]), optimizer=optimizer, standardize=standardize, **options)
    initial_params = stack_parameters(model)
    schuss.train(X, y, initial=model, optimizer=optimizer, **options).update(X, y, **options)
    schuss.minimize(lambda theta: np.multiply(theta, 2, out=theta), inputs[4])
    for array, copy in zip([*inputs, stack_parameters(model)], [*before, initial_params], strict=True):
        assert_array_equal(array, copy)


@for_auto_and_adam
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("constant", [0, 0.1, 7])
def test_constant_feature_has_a_zero_coefficient(constant, storage, optimizer):
    X, y = generate_data()
    model = schuss.train(storage(np.c_[np.full(90, constant), X]), y, optimizer=optimizer)
    assert model.coef[0] == 0
    assert_allclose(model.coef[1:], schuss.train(X, y).coef, atol=0.02)


@pytest.mark.parametrize("loss", ["auto", "hinge"])
@pytest.mark.parametrize("labels", [(0, 1), (1, 2), (False, True), ("no", "yes")])
def test_predictions_use_the_original_labels(labels, loss):
    X, y = generate_data("log_loss")
    signed = schuss.train(X, 2 * y - 1, loss=loss).predict(X)
    predicted = schuss.train(X, np.array(labels)[y], loss=loss).predict(X)
    assert predicted.tolist() == [labels[sign > 0] for sign in signed.tolist()]


def test_loaded_model_keeps_its_options(tmp_path):
    X, y = generate_data()
    model = schuss.train(X, y, loss="huber", epsilon=0.5, alpha=0.3, optimizer="adam", epochs=2)
    model.save(tmp_path / "model")
    resumed = schuss.load(tmp_path / "model").update(X, y, alpha=0.3)
    assert_array_equal(stack_parameters(resumed), stack_parameters(model.update(X, y)))
    for name, value in {"loss": "mse", "alpha": 0.1, "epsilon": 2, "optimizer": "sgd", "standardize": False}.items():
        with pytest.raises(schuss.OptionError, match=f"trained with `{name}` set to"):
            resumed.update(X, y, **{name: value})


def test_update_splits_its_rows_into_batches():
    X, y = generate_data(row_count=500)
    model = schuss.train(X, y, optimizer="sgd", batch_size=10, epochs=1).update(X, y)
    assert model.history["step"].tolist() == [50, 100]


@pytest.mark.parametrize(("gradient", "step"), [(1, 0.1), (1e-6, 0.0990), (1e-8, 0.05), (-1, -0.1)])
def test_first_adam_step_has_the_expected_size(gradient, step):
    result = schuss.minimize(lambda theta: np.full(1, gradient), [0.0], learning_rate=0.1, epochs=1)
    assert -result.params[0] == pytest.approx(step, abs=5e-5)


@pytest.mark.parametrize("options", [{"tol": None}, {"optimizer": "adam", "batch_size": 1}], ids=str)
def test_keyboard_interrupt_stops_training_and_preserves_the_model(options):
    X, y = generate_data("log_loss", row_count=50_000, feature_count=20)
    model = schuss.train(X, y, epochs=1, **options)
    interrupt_times = []

    def send_interrupt():
        interrupt_times.append(time.process_time())  # unlike wall time, CPU time does not depend on the machine's load
        _thread.interrupt_main()

    for call in (lambda: schuss.train(X, y, epochs=10**6, **options), lambda: model.update(X, y, epochs=10**6)):
        model.update(X[:9], y[:9])
        before = stack_parameters(model)
        threading.Timer(0.3, send_interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            call()
        assert time.process_time() - interrupt_times[-1] < 0.3
        assert_array_equal(stack_parameters(model), before)


def test_minimize_rejects_a_broadcast_gradient_and_train_accepts_a_column_target():
    X, y = generate_data()
    with pytest.raises(schuss.DataError, match=r"shape \(5, 32\).*shape \(5, 1\)"):
        schuss.minimize(lambda theta, X, y: X.T @ (X @ theta - y), np.zeros((5, 1)), data=(X, y))
    assert_array_equal(stack_parameters(schuss.train(X, y[:, None])), stack_parameters(schuss.train(X, y)))
