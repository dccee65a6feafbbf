"""The first-order optimizers against their textbook forms, on dense and sparse rows."""

import numpy as np
import pytest
import textbook
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from textbook import OPTIMIZERS, compute_relative_gap, generate_data, stack_parameters

import schuss
from schuss.backends.cpu.epochs.shuffle import shuffle_rows
from schuss.formulas.shuffling import generate_epoch_keys

ROW_COUNT = 90
EPOCH_COUNT = 3
RNG = np.random.default_rng(1)
ROW_OPTIONS = {"weight": RNG.uniform(0.2, 3, ROW_COUNT), "offset": RNG.normal(0, 0.3, ROW_COUNT), "alpha": 0.05}
OBJECTIVES = {
    "unstandardized": ("mse", 2, {"loss": "mse", "standardize": False, "alpha": 0}),
    "standardized": ("mse", 2, {"loss": "mse", **ROW_OPTIONS}),
    "no intercept": ("log_loss", 2, {"loss": "log_loss", "fit_intercept": False, **ROW_OPTIONS}),
    "poisson": ("poisson", 2, {"loss": "poisson", "standardize": False, **ROW_OPTIONS}),
    "multinomial": ("log_loss", 4, {"loss": "log_loss", **ROW_OPTIONS}),
    "one-vs-rest": ("log_loss", 3, {"loss": "squared_hinge", **ROW_OPTIONS}),
}


def compute_orders(row_count, epoch_count, seed=0):
    return shuffle_rows(
        np.arange(row_count, dtype=np.uint32), generate_epoch_keys(seed, 0, 0, epoch_count), is_identity=True
    )


def assert_parameters_close(model, expected):
    assert_allclose(stack_parameters(model), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("batch_size", [1, 7, 80, ROW_COUNT])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_matches_textbook(optimizer, batch_size, objective):
    data_loss, class_count, options = OBJECTIVES[objective]
    X, y = generate_data(data_loss, ROW_COUNT, class_count=class_count)
    iterates = textbook.train_linear_model(
        X, y, optimizer, lambda step: 0.002, batch_size, EPOCH_COUNT, compute_orders(ROW_COUNT, EPOCH_COUNT), **options
    )
    step_options = {"optimizer": optimizer, "learning_rate": 0.002, "batch_size": batch_size, "epochs": EPOCH_COUNT}
    assert_parameters_close(schuss.train(X, y, **step_options, **options), iterates[-1])


@pytest.mark.parametrize("optimizer", [name for name in OPTIMIZERS if name not in ("gd", "svrg")])
def test_update_matches_textbook_step_by_step(optimizer):
    X, y = generate_data(row_count=24)
    options = {"loss": "mse", "standardize": False, "alpha": 0.1}
    step_options = {"optimizer": optimizer, "learning_rate": 0.02, "batch_size": 4, "shuffle": False}
    iterates = textbook.train_linear_model(X, y, optimizer, lambda step: 0.02, 4, 1, **options)
    model = schuss.train(X[:4], y[:4], epochs=1, **step_options, **options)
    for step, expected in enumerate(iterates[1:], 1):
        assert_parameters_close(model.update(X[4 * step : 4 * step + 4], y[4 * step : 4 * step + 4]), expected)


@pytest.mark.parametrize("optimizer", ["gd", "sgd", "adam"])
@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        (schuss.InverseDecay(0.05, gamma=0.1), lambda step, step_count: 0.05 / (1 + 0.1 * step)),
        (schuss.ExponentialDecay(0.05, gamma=0.1), lambda step, step_count: 0.05 * np.exp(-0.1 * step)),
        (schuss.PowerDecay(0.05, power=0.7), lambda step, step_count: 0.05 / (step + 1) ** 0.7),
        (schuss.CosineDecay(0.05), lambda step, step_count: 0.05 * (1 + np.cos(np.pi * step / step_count)) / 2),
        (lambda step: 0.05 if step % 2 else 0.01, lambda step, step_count: 0.05 if step % 2 else 0.01),
    ],
)
def test_schedule_matches_its_formula(optimizer, schedule, formula):
    X, y = generate_data()
    steps_per_epoch = 1 if optimizer == "gd" else 13
    model = schuss.train(X, y, optimizer=optimizer, learning_rate=schedule, batch_size=7, epochs=5, shuffle=False)
    assert_parameters_close(
        model,
        textbook.train_linear_model(X, y, optimizer, lambda step: formula(step, 5 * steps_per_epoch), 7, 5, loss="mse")[
            -1
        ],
    )
    assert_allclose(
        model.history["learning_rate"], [formula(step - 1, 5 * steps_per_epoch) for step in model.history["step"]]
    )


@pytest.mark.parametrize("average", [True, 20])
@pytest.mark.parametrize(("optimizer", "batch_size"), [("sgd", 1), ("sgd", 3), ("adam", 7)])
def test_averaging_returns_mean_of_iterates(optimizer, batch_size, average):
    X, y = generate_data()
    options = OBJECTIVES["standardized"][2] | {"alpha": 3.0}
    step_options = {"learning_rate": 0.05, "batch_size": batch_size, "epochs": EPOCH_COUNT, "shuffle": False}
    iterates = textbook.train_linear_model(X, y, optimizer, lambda step: 0.05, batch_size, EPOCH_COUNT, **options)
    assert_parameters_close(
        schuss.train(X, y, optimizer=optimizer, average=average, **step_options, **options),
        iterates[average - 1 :].mean(0),
    )


def test_custom_optimizer_needs_only_direction():
    class SignSGD(schuss.Optimizer):
        def direction(self, gradient, first, second, corrections):
            return (gradient > 0) * 2.0 - 1.0, 1.0, first, second

    X = np.array([[1.0, -1.0], [2.0, -3.0]])
    model = schuss.train(X, [50, 90], loss="mse", optimizer=SignSGD(), learning_rate=0.5, epochs=3, standardize=False)
    assert_parameters_close(model, [[1.5, -1.5, 1.5]])


def test_backtracking_is_monotone_and_converges():
    X, y = generate_data("log_loss")
    model = schuss.train(X, y, learning_rate="backtracking", epochs=200)
    assert model.solver == "gd"
    assert (np.diff(model.history["loss"]) <= 1e-15).all()
    assert compute_relative_gap(model, X, y, loss="log_loss", alpha=model.alpha) < 1e-9


def test_gradient_descent_is_independent_of_thread_count():
    X, y = generate_data("log_loss", row_count=40_000)
    serial, parallel = (schuss.train(X, y, optimizer="gd", epochs=5, threads=thread_count) for thread_count in (1, 2))
    assert_parameters_close(parallel, stack_parameters(serial))
    assert_allclose(parallel.history["loss"], serial.history["loss"], rtol=1e-9)


@pytest.mark.parametrize("row_count", [2, 90, 256, 257, 5000])
def test_each_epoch_has_a_new_permutation(row_count):
    orders = np.vstack([compute_orders(row_count, 20, seed) for seed in (0, 1)])
    assert_array_equal(np.sort(orders), np.tile(np.arange(row_count), (40, 1)))
    assert len(np.unique(orders, axis=0)) == (2 if row_count == 2 else 40)


def test_permutation_is_uniform_over_positions_and_adjacent_pairs():
    orders = compute_orders(12, 12_000).astype(int)
    assert stats.chisquare(np.bincount(orders[:, 0])).pvalue > 1e-3
    pairs = np.bincount(orders[:, 4] * 12 + orders[:, 5], minlength=144).reshape(12, 12)
    assert stats.chisquare(pairs[~np.eye(12, dtype=bool)]).pvalue > 1e-3


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(("optimizer", "batch_size"), [("gd", "all"), ("sgd", 1), ("sgd", 7)])
def test_sgd_gives_same_model_on_sparse_rows(optimizer, batch_size, objective):
    data_loss, class_count, options = OBJECTIVES[objective]
    X, y = generate_data(data_loss, ROW_COUNT, 12, class_count, density=0.5)
    X[9:, :4] = 0  # too few non-zeros to be centered
    step_options = {"optimizer": optimizer, "learning_rate": 0.005, "batch_size": batch_size, "epochs": EPOCH_COUNT}
    expected = stack_parameters(schuss.train(X, y, **step_options, **options))
    assert_parameters_close(schuss.train(sparse.csr_array(X), y, **step_options, **options), expected)


@pytest.mark.parametrize("optimizer", OPTIMIZERS[2:])
def test_lazy_sparse_updates_preserve_optimum(optimizer):
    X, y = generate_data("log_loss", row_count=600, feature_count=40, density=0.06)
    X[:, 0] = np.random.default_rng(2).normal(5, 2, 600)
    options = {"loss": "log_loss", "alpha": 0.02, "weight": np.random.default_rng(3).uniform(0.5, 2, 600)}
    model = schuss.train(sparse.csr_array(X), y, optimizer=optimizer, batch_size=8, epochs=400, **options)
    assert compute_relative_gap(model, X, y, **options) < 1e-3


@pytest.mark.parametrize("loss", ["mse", "log_loss", "poisson"])
@pytest.mark.parametrize("batch_size", [1, "auto", "all"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_automatic_rate_converges_on_unscaled_data(optimizer, batch_size, loss):
    X, y = generate_data(loss, row_count=400)
    X = X * [1e4, 1, 1e-3, 30, 1] + [1e5, 0, 0, 1950, 7]
    y = y * (1e5 if loss == "mse" else 1)
    model = schuss.train(X, y, loss=loss, optimizer=optimizer, batch_size=batch_size)
    assert compute_relative_gap(model, X, y, loss=loss) < 0.01


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_automatic_rate_is_stable_without_standardization(optimizer):
    X, y = generate_data(row_count=400)
    X = X * [1e4, 1, 1e-3, 30, 1] + [1e4, 0, 0, 1950, 7]
    y = y * 1e5
    model = schuss.train(X, y, optimizer=optimizer, standardize=False)
    assert model.objective < 0.8 * np.mean(y**2)


@pytest.mark.parametrize("to_storage", [np.asarray, sparse.csr_array])
def test_l1_gives_exact_zeros_under_gradient_noise(to_storage):
    X, _ = generate_data(row_count=500, feature_count=30, density=0.3)
    y = X[:, -3:] @ [2, -3, 1.5] + np.random.default_rng(1).normal(0, 0.3, 500)
    options = {"loss": "mse", "alpha": 0.1, "l1_ratio": 1}
    model = schuss.train(to_storage(X), y, optimizer="sgd", **options)
    assert_array_equal(np.flatnonzero(model.coef), [27, 28, 29])
    assert compute_relative_gap(model, X, y, **options) < 1e-3


@pytest.mark.parametrize("optimizer", ["auto", "adam"])
def test_result_is_bitwise_reproducible_and_depends_on_seed(optimizer):
    X, y = generate_data("log_loss", row_count=80_000)
    first, repeated, reseeded = (schuss.train(X, y, optimizer=optimizer, epochs=9, seed=seed) for seed in (0, 0, 1))
    assert_array_equal(stack_parameters(first), stack_parameters(repeated))
    assert (stack_parameters(first) != stack_parameters(reseeded)).any()
