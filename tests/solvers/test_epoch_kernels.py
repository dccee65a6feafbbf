"""The CPU epoch kernels: chunks, pipelining and the prefetch ring, with thresholds lowered to suit small data."""

import contextlib
import types
from unittest import mock

import numpy as np
import pytest
import textbook
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from textbook import generate_data, stack_parameters

import schuss
from schuss.backends.cpu.epochs import epoch_runner, prefetch, sgd_steps
from schuss.backends.cpu.epochs.shuffle import shuffle_rows
from schuss.formulas.shuffling import count_permutation_bits, generate_epoch_keys, permute_index
from schuss.solvers.first_order import construction
from tests.solvers.test_optimizers import assert_parameters_close, compute_orders

ROW_COUNT = 3000
RNG = np.random.default_rng(1)
ROW_OPTIONS = {"weight": RNG.uniform(0.2, 3, ROW_COUNT), "offset": RNG.normal(0, 0.3, ROW_COUNT)}


@pytest.fixture
def low_thresholds(monkeypatch):
    """Give any shuffled block prefetching, the ring and many chunks."""
    monkeypatch.setattr(epoch_runner, "MIN_RING_WORK", 0)
    monkeypatch.setattr(epoch_runner, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(epoch_runner, "CACHE_BYTES", 0)


@pytest.mark.parametrize(
    "options",
    [
        {"standardize": False, "alpha": 0},
        {"standardize": False, "alpha": 2.0, "fit_intercept": False, **ROW_OPTIONS},
        {"alpha": 2.0, **ROW_OPTIONS},
        {"alpha": 0.01, "fit_intercept": False},
    ],
)
def test_pipelined_steps_match_textbook(options, request):
    X, y = generate_data("log_loss", ROW_COUNT)
    options = options | {"loss": "log_loss"}
    step_options = {
        "optimizer": "sgd",
        "batch_size": 1,
        "epochs": 2,
        "learning_rate": schuss.InverseDecay(0.05, gamma=1e-3),
    }
    unchunked = schuss.train(X, y, **step_options, **options)
    request.getfixturevalue("low_thresholds")
    model = schuss.train(X, y, **step_options, **options)
    assert_parameters_close(
        model,
        textbook.train_linear_model(
            X, y, "sgd", lambda step: 0.05 / (1 + 1e-3 * step), 1, 2, compute_orders(ROW_COUNT, 2), **options
        )[-1],
    )
    assert_allclose(model.history["loss"], unchunked.history["loss"], rtol=1e-9)


@pytest.mark.usefixtures("low_thresholds")
@pytest.mark.parametrize("to_storage", [np.asarray, sparse.csr_matrix])
def test_average_spans_chunks_and_scale_resets(to_storage):
    X, y = generate_data("log_loss", ROW_COUNT)
    options = {"loss": "log_loss", "alpha": 2.0, **ROW_OPTIONS}
    model = schuss.train(to_storage(X), y, learning_rate=0.05, batch_size=1, epochs=2, average=700, **options)
    assert_parameters_close(
        model,
        textbook.train_linear_model(X, y, "sgd", lambda step: 0.05, 1, 2, compute_orders(ROW_COUNT, 2), **options)[
            699:
        ].mean(0),
    )


@pytest.mark.usefixtures("low_thresholds")
@pytest.mark.parametrize(("optimizer", "batch_size"), [("sgd", 1), ("adam", 16)])
@pytest.mark.parametrize("to_storage", [np.asarray, sparse.csr_matrix])
def test_background_thread_is_bitwise_neutral(to_storage, optimizer, batch_size):
    X, y = generate_data("log_loss", ROW_COUNT, density=0.6)
    step_options = {
        "optimizer": optimizer,
        "batch_size": batch_size,
        "epochs": 3,
        "learning_rate": 0.01,
        "standardize": False,
    }
    serial, parallel = (
        schuss.train(to_storage(X), y, threads=thread_count, **step_options, **ROW_OPTIONS) for thread_count in (1, 2)
    )
    assert_array_equal(stack_parameters(serial), stack_parameters(parallel))
    assert_array_equal(serial.history["loss"], parallel.history["loss"])


@pytest.mark.usefixtures("low_thresholds")
@pytest.mark.parametrize("fills_ring", [False, True])
@pytest.mark.parametrize("to_storage", [np.asarray, sparse.csr_matrix])
def test_result_is_independent_of_ring_timing(to_storage, fills_ring, monkeypatch):
    """The background thread never starts, or fills the ring once before the kernel starts and then goes to sleep."""

    @contextlib.contextmanager
    def run_before_kernel(submit, fill_ring, source):
        if fills_ring:
            with pytest.raises(InterruptedError):
                fill_ring(source)
            assert (source.ring.slot_chunks >= 0).any()
        yield

    X, y = generate_data("log_loss", ROW_COUNT, density=0.6)
    step_options = {
        "optimizer": "sgd",
        "batch_size": 1,
        "epochs": 3,
        "learning_rate": 0.01,
        "standardize": False,
        **ROW_OPTIONS,
    }
    expected = schuss.train(to_storage(X), y, threads=1, **step_options)
    monkeypatch.setattr(prefetch, "run_in_background", run_before_kernel)
    monkeypatch.setattr(prefetch, "time", types.SimpleNamespace(sleep=mock.Mock(side_effect=InterruptedError)))
    model = schuss.train(to_storage(X), y, threads=2, **step_options)
    assert_array_equal(stack_parameters(model), stack_parameters(expected))
    assert_array_equal(model.history["loss"], expected.history["loss"])


@pytest.mark.parametrize(
    ("row_count", "epoch_count"), [(2**18, 1), (2**17 + 1, 1), (300_000, 1), (1460, 179), (2**17, 3)]
)
def test_shuffle_matches_permutation_formula(row_count, epoch_count):
    keys = generate_epoch_keys(3, 0, 0, epoch_count)
    rows = np.arange(row_count, dtype=np.uint32)
    bit_count = count_permutation_bits(row_count)
    images = [
        permute_index(np.arange(2**bit_count, dtype=np.uint32), epoch_keys, 2**bit_count - 1, bit_count // 2)
        for epoch_keys in keys
    ]
    assert_array_equal(shuffle_rows(rows, keys, is_identity=True), [image[image < row_count] for image in images])


@pytest.mark.parametrize("class_count", [2, 3])
def test_parallel_full_batch_matches_serial_and_is_reproducible(class_count, monkeypatch):
    X = np.random.default_rng(0).normal(1, 2, (60_000, 20))
    y = X[:, :class_count].argmax(axis=1)
    weight = 1 + X[:, -1] ** 2
    options = {"loss": "log_loss", "optimizer": "gd", "learning_rate": 0.5, "epochs": 40, "weight": weight}
    serial, parallel = (schuss.train(X, y, threads=thread_count, **options) for thread_count in (1, 2))
    assert_allclose(stack_parameters(parallel), stack_parameters(serial), rtol=1e-9, atol=1e-13)
    assert_allclose(parallel.history["loss"], serial.history["loss"], rtol=1e-11)
    assert (parallel.objective, parallel.fit.mean_loss) == pytest.approx(
        (serial.objective, serial.fit.mean_loss), rel=1e-11
    )
    assert_array_equal(parallel.history["step"], serial.history["step"])
    assert_array_equal(stack_parameters(schuss.train(X, y, threads=2, **options)), stack_parameters(parallel))


@pytest.mark.usefixtures("low_thresholds")
@pytest.mark.parametrize(
    ("to_storage", "feature_count", "options"),
    [
        (np.asarray, 67, {"standardize": False, "alpha": 0}),
        (np.asarray, 301, {"alpha": 2.0, "average": 700, **ROW_OPTIONS}),
        (sparse.csr_matrix, 67, {"alpha": 0.1, "average": 700}),
    ],
)
def test_single_row_steps_on_many_features_match_textbook(to_storage, feature_count, options):
    rng = np.random.default_rng(feature_count)
    options = options | {"loss": "log_loss"}
    X = rng.normal(0.3, 1, (ROW_COUNT, feature_count)) * (
        rng.random((ROW_COUNT, feature_count)) < rng.random((ROW_COUNT, 1))
    )
    y = (X[:, 0] - X[:, -1] > rng.logistic(size=ROW_COUNT)) * 1
    model = schuss.train(to_storage(X), y, optimizer="sgd", learning_rate=0.005, batch_size=1, epochs=2, **options)
    average_from = options.pop("average", 2 * ROW_COUNT) - 1
    assert_parameters_close(
        model,
        textbook.train_linear_model(X, y, "sgd", lambda step: 0.005, 1, 2, compute_orders(ROW_COUNT, 2), **options)[
            average_from:
        ].mean(0),
    )


@pytest.mark.usefixtures("low_thresholds")
def test_coefficient_prefetching_leaves_steps_unchanged():
    X, y = generate_data("log_loss", ROW_COUNT, density=0.6)
    padded_X = sparse.hstack(
        [sparse.csr_matrix(X), sparse.csr_matrix((ROW_COUNT, sgd_steps.MAX_CACHED_FEATURES))], format="csr"
    )
    step_options = {"optimizer": "sgd", "batch_size": 1, "epochs": 2, "learning_rate": 0.01, "standardize": False}
    assert_allclose(
        schuss.train(padded_X, y, **step_options).coef[: X.shape[1]], schuss.train(X, y, **step_options).coef, rtol=1e-9
    )


@pytest.mark.parametrize("max_pipelined_features", [0, 64])
def test_fused_steps_apply_derivative_limit(max_pipelined_features, monkeypatch):
    monkeypatch.setattr(epoch_runner, "MAX_PIPELINED_FEATURES", max_pipelined_features)
    X, y = generate_data("log_loss", ROW_COUNT)
    model = schuss.SGDClassifier(penalty=None, learning_rate="pa1", eta0=0.1, max_iter=2, tol=None, random_state=0)
    dense_coef = model.fit(X, y).coef_
    assert_allclose(model.fit(sparse.csr_matrix(X), y).coef_, dense_coef, rtol=1e-9)


@pytest.mark.usefixtures("low_thresholds")
@pytest.mark.parametrize("to_storage", [np.asarray, sparse.csr_matrix])
def test_in_kernel_svrg_matches_solver_snapshot(to_storage, monkeypatch):
    X, y = generate_data("log_loss", ROW_COUNT, density=0.6)
    step_options = {"optimizer": "svrg", "batch_size": 16, "epochs": 3, "learning_rate": 0.01}
    in_kernel = schuss.train(to_storage(X), y, **step_options, **ROW_OPTIONS)
    monkeypatch.setattr(construction, "MAX_IN_KERNEL_SVRG_WORK", 0)
    in_solver = schuss.train(to_storage(X), y, **step_options, **ROW_OPTIONS)
    assert_allclose(stack_parameters(in_kernel), stack_parameters(in_solver), rtol=1e-9)
    assert_array_equal(in_kernel.history["rows_read"], in_solver.history["rows_read"])


@pytest.mark.parametrize("to_storage", [np.asarray, sparse.csr_matrix])
def test_infinite_margin_raises_data_error(to_storage):
    X = np.array([[1.0], [-1.0], [np.inf]])
    y = [1, 0, 1]
    step_options = {"optimizer": "sgd", "batch_size": 1, "epochs": 1, "learning_rate": 0.1, "shuffle": False}
    with pytest.raises(schuss.DataError, match="row 2"):
        schuss.train(to_storage(X), y, loss="hinge", standardize=False, **step_options)


def test_sparse_update_continues_bitwise_beyond_sample_size():
    X = sparse.random(30_000, 50, 0.02, format="csr", random_state=0)
    y = np.arange(30_000) % 2
    step_options = {"optimizer": "adam", "batch_size": 64, "alpha": 1e-4, "standardize": False}
    updated = schuss.train(X, y, epochs=1, **step_options).update(X, y)
    assert_array_equal(stack_parameters(updated), stack_parameters(schuss.train(X, y, epochs=2, **step_options)))


@pytest.mark.parametrize(("optimizer", "batch_size"), [("sgd", 1), ("adam", 16)])
@pytest.mark.parametrize("to_storage", [np.asarray, sparse.csr_matrix])
def test_infinite_value_with_zero_loss_raises_data_error(to_storage, optimizer, batch_size):
    X = np.resize([1.0, -1.0], (ROW_COUNT, 1))
    y = np.resize([1, 0], ROW_COUNT)
    X[-2] = np.inf
    step_options = {
        "optimizer": optimizer,
        "batch_size": batch_size,
        "epochs": 1,
        "learning_rate": 0.1,
        "shuffle": False,
    }
    with pytest.raises(schuss.DataError, match=f"row {ROW_COUNT - 2}"):
        schuss.train(to_storage(X), y, loss="hinge", standardize=False, **step_options)
