"""The CUDA backend against the CPU's. All but the first tests need a GPU; each compiles kernels, so use ``-n``."""

import importlib.util
import itertools
import math
import signal
import sys
import threading
import time
import types

import numpy as np
import pytest
import scipy.sparse
from comparisons import assert_same_model, assert_same_optimum, assert_same_trajectory, generate_problem

import schuss
from schuss.backends import cuda
from schuss.formulas.losses import Loss


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(schuss.ResourceError, match=r"pip install '.\[cuda\]'"):
        schuss.train([[1], [2], [4]], [3, 5, 9], device="cuda")


@pytest.mark.parametrize(("status", "words"), [(35, "No working NVIDIA driver"), (100, "reports no GPU")])
def test_a_missing_driver_or_device_is_named(monkeypatch, status, words):
    failure = type("CUDARuntimeError", (RuntimeError,), {"status": status})

    def count():
        raise failure

    runtime = types.SimpleNamespace(getDeviceCount=count, CUDARuntimeError=failure)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    monkeypatch.setitem(sys.modules, "cupy.cuda", types.SimpleNamespace(runtime=runtime))
    with pytest.raises(schuss.ResourceError, match=words):
        cuda.check_available()


@pytest.fixture
def cupy():
    try:
        cuda.check_available()
    except schuss.ResourceError as error:
        pytest.skip(str(error))
    return importlib.import_module("cupy")


LOSSES = sorted(Loss.registry)
OPTIMIZERS = ["gd", "sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "svrg"]
SHAPES = list(itertools.product([3, 100, 257, 5000], ["float64", "float32"]))
LATIN_SQUARE = [
    (loss, optimizer, *SHAPES[(i + j) % len(SHAPES)])
    for (i, loss), (j, optimizer) in itertools.product(enumerate(LOSSES), enumerate(OPTIMIZERS))
]


@pytest.mark.parametrize(("loss", "optimizer", "width", "dtype"), LATIN_SQUARE)
def test_each_loss_and_optimizer(cupy, loss, optimizer, width, dtype):
    """Each loss and each optimiser meets the others, and every width in both precisions."""
    rate = 0.01 / width if optimizer in ("momentum", "nesterov", "rmsprop") else 0.05 / width
    assert_same_trajectory(
        *generate_problem(loss, width=width, dtype=dtype), loss=loss, optimizer=optimizer, learning_rate=rate
    )


@pytest.mark.parametrize(("optimizer", "shape"), list(zip(OPTIMIZERS, SHAPES, strict=True)))
def test_sparse_rows(cupy, optimizer, shape):
    X, y = generate_problem("log_loss", width=shape[0], dtype=shape[1], sparse=True)
    assert_same_trajectory(X, y, optimizer=optimizer, alpha=0.01)


@pytest.mark.parametrize(
    ("loss", "classes", "sparse", "optimizer"),
    [
        ("log_loss", 2, False, "adam"),
        ("log_loss", 3, False, "svrg"),
        ("log_loss", 3, True, "adam"),
        ("log_loss", 19, False, "sgd"),
        ("hinge", 3, True, "sgd"),
    ],
)
def test_classes_weights_offsets_penalties_and_averages(cupy, loss, classes, sparse, optimizer):
    X, y = generate_problem(loss, sparse=sparse, class_count=classes)
    random = np.random.default_rng(1)
    given = {"weight": random.integers(0, 4, len(y)) / 3, "offset": random.normal(size=len(y)), "validation": 0.2}
    assert_same_trajectory(X, y, loss=loss, optimizer=optimizer, alpha=0.01, l1_ratio=0.5, average=5, **given)


@pytest.mark.parametrize(("width", "batch_size"), [(20, 1), (20, 7), (256, 700), (256, 9000), (3, 20_000), (2048, 300)])
@pytest.mark.parametrize("use_fused_kernel", [False, True])
def test_batch_sizes(cupy, monkeypatch, width, batch_size, use_fused_kernel):
    monkeypatch.setattr("schuss.backends.cuda.matrix.USE_FUSED_KERNEL", use_fused_kernel)
    X, y = generate_problem("log_loss", row_count=2 * batch_size + 101, width=width, dtype=np.float32)
    assert_same_trajectory(X, y, optimizer="adam", batch_size=batch_size)


def test_schedules_and_slices(cupy, monkeypatch):
    monkeypatch.setattr("schuss.backends.cuda.epoch_runner.LAUNCH_WORK", 2e6)
    X, y = generate_problem()
    decays = [kind(0.01) for kind in (schuss.InverseDecay, schuss.ExponentialDecay, schuss.PowerDecay)]
    for rate in ["auto", *decays, schuss.CosineDecay(0.01), lambda step: 0.01 / (1 + step % 3)]:
        assert_same_trajectory(X, y, optimizer="sgd", learning_rate=rate, shuffle=rate != "auto")
    assert_same_trajectory(X, y, optimizer="gd", learning_rate="backtracking")


class PseudoHuber(schuss.Loss):
    width = 2.0

    def value(self, score, target):
        return math.sqrt(self.width + (score - target) ** 2) - math.sqrt(self.width)

    def slope(self, score, target):
        return (score - target) / math.sqrt(self.width + (score - target) ** 2)


def test_a_users_own_loss(cupy):
    assert_same_trajectory(*generate_problem(), loss=PseudoHuber(), optimizer="adam")
    assert_same_optimum(*generate_problem(), loss=PseudoHuber())


@pytest.mark.parametrize("loss", [loss for loss in LOSSES if loss != "perceptron"])
def test_auto_on_each_loss(cupy, loss):
    assert_same_optimum(*generate_problem(loss, row_count=40_000, dtype=np.float32), loss=loss)


@pytest.mark.parametrize(
    ("width", "sparse", "classes", "options"),
    [
        (3, False, 2, {"fit_intercept": False}),
        (100, False, 2, {"l1_ratio": 1, "alpha": 0.01}),
        (257, False, 10, {}),
        (20, False, 3, {"class_weight": "balanced"}),
        (5000, False, 2, {"alpha": 0.01}),
        (100, True, 3, {"weight": np.arange(6000) % 3}),
        (5000, True, 2, {"standardize": False}),
        (20, False, 2, {"alpha": [0.1, 1e-3]}),
    ],
)
def test_auto_on_each_shape(cupy, width, sparse, classes, options):
    X, y = generate_problem("log_loss", row_count=6000, width=width, sparse=sparse, class_count=classes)
    assert_same_optimum(X, y, loss="log_loss", **options)


def test_constant_and_late_columns(cupy):
    X, y = generate_problem(row_count=3000)
    X[:, 0], X[:, 1], X[:, 2], X[:, 3] = 0.1, 0, np.arange(3000) > 2000, X[:, 3] + 1e6
    weight = np.random.default_rng(0).random(3000)
    gpu, cpu = (schuss.train(X, y, weight=weight, alpha=0.1, device=device) for device in ("cuda", "cpu"))
    assert gpu.coef[0] == gpu.coef[1] == 0
    np.testing.assert_allclose(gpu.coef, cpu.coef, atol=1e-7)


@pytest.mark.parametrize("sparse", [False, True])
def test_streaming(cupy, sparse):
    X, y = generate_problem("log_loss", row_count=60_000, width=100, sparse=sparse)
    X, y = X[np.argsort(y)], np.sort(y)
    memory = (X.data.nbytes + X.indices.nbytes if sparse else X.nbytes) // 4
    assert_same_optimum(X, y, memory=memory)
    options = {"optimizer": "adam", "batch_size": 64, "epochs": 4, "device": "cuda"}
    streamed, whole = (schuss.train(X, y, memory=budget, **options) for budget in (memory, None))
    assert streamed.objective == pytest.approx(whole.objective, rel=0.01)


def test_streaming_keeps_to_its_budget(cupy):
    X, y = generate_problem("log_loss", row_count=200_000, width=100)
    pool, used = cupy.cuda.MemoryPool(), []
    with cupy.cuda.using_allocator(pool.malloc):
        schuss.train(X, y, device="cuda", memory=X.nbytes // 4, threads=1, callback=lambda _: used.append(0))
    assert used
    assert 0 < pool.total_bytes() < X.nbytes / 8


def test_a_file_streams_through_the_device(cupy, tmp_path):
    X, y = generate_problem(row_count=20_000)
    np.savetxt(tmp_path / "rows.csv", np.c_[X, y], delimiter=",", header=",".join("abcdefghijklmnopqrsty"), comments="")
    assert_same_optimum(tmp_path / "rows.csv", "y", memory="1MB")


@pytest.mark.parametrize(("where", "memory"), [("host", None), ("host", "1MB"), ("device", None)])
def test_nan_is_located(cupy, where, memory):
    X, y = generate_problem(row_count=20_000)
    X[12_345, 7] = np.nan
    with pytest.raises(schuss.DataError, match="NaN in row 12345, column 7"):
        schuss.train(cupy.asarray(X) if where == "device" else X, y, device="cuda", memory=memory)


def test_divergence_is_reported(cupy):
    with pytest.raises(schuss.DivergenceError):
        schuss.train(*generate_problem(), device="cuda", optimizer="sgd", learning_rate=50.0)


def copy_to_device(library, array):
    if library == "cupy":
        import cupy
        import cupyx.scipy.sparse

        return cupyx.scipy.sparse.csr_matrix(array) if scipy.sparse.issparse(array) else cupy.asarray(array)
    torch = pytest.importorskip("torch")
    if scipy.sparse.issparse(array):
        return torch.as_tensor(array.toarray(), device="cuda").to_sparse_csr()
    return torch.as_tensor(array, device="cuda")


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_arrays_on_the_device(cupy, library, sparse):
    from schuss.features.matrices import as_matrix

    X, y = generate_problem("log_loss", sparse=sparse, class_count=3)
    there, labels = copy_to_device(library, X), copy_to_device(library, y + 5)
    if not sparse:
        assert as_matrix(there).data.ptr == there.__cuda_array_interface__["data"][0]
    options = {"loss": "log_loss", "optimizer": "adam", "epochs": 2}
    for weight in (None, np.arange(len(y)) % 3):
        given = None if weight is None else copy_to_device(library, weight)
        model = schuss.train(there, labels, device="cuda", weight=given, **options)
        assert_same_model(model, schuss.train(X, y + 5, weight=weight, **options))
    for method in (model.predict, model.predict_proba, model.predict_log_proba, model.decision_function):
        result = method(there)
        assert type(result) is type(labels)
        np.testing.assert_allclose(cupy.from_dlpack(result).get(), method(X), atol=1e-12)
    assert model.evaluate(there, labels) == pytest.approx(model.evaluate(X, y + 5))
    with pytest.raises(schuss.OptionError, match="device='cuda'"):
        schuss.train(there, labels)


def test_other_kinds_of_array_and_label_on_the_device(cupy):
    X, y = generate_problem("log_loss")
    X, names = X.round().astype(np.int64), np.array(["no", "yes"])[y]
    model = schuss.train(cupy.asfortranarray(cupy.asarray(X)), names, device="cuda")
    assert model.objective == pytest.approx(schuss.train(X, names).objective)
    assert model.predict(cupy.asarray(X)).tolist() == model.predict(X).tolist()
    model = schuss.train(cupy.asarray(X[:, 1:]), cupy.asarray(X[:, :1] + 0.5), device="cuda")
    np.testing.assert_allclose(model.coef, schuss.train(X[:, 1:], X[:, 0] + 0.5).coef, atol=1e-9)
    with pytest.raises(schuss.DataError, match="target must be finite"):
        schuss.train(cupy.asarray(X), cupy.full(len(X), np.nan), device="cuda")


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_models_and_checkpoints_move(cupy, tmp_path, first, second):
    X, y = generate_problem("log_loss")
    options = {"optimizer": "adam", "learning_rate": 0.01}
    whole = schuss.train(X, y, epochs=4, **options)
    schuss.train(X, y, epochs=3, device=first, **options).save(tmp_path / "model")
    assert_same_model(schuss.load(tmp_path / "model").update(X, y, device=second), whole)

    seen = []

    def interrupt(line):
        seen.append(line["epoch"])
        if seen == [1, 2]:
            raise KeyboardInterrupt

    options |= {"epochs": 4, "checkpoint": tmp_path / "checkpoint", "callback": interrupt}
    with pytest.raises(KeyboardInterrupt):
        schuss.train(X, y, device=first, **options)
    assert_same_model(schuss.train(X, y, device=second, **options), whole)
    assert seen == [1, 2, 2, 3, 4]


def test_update_after_auto(cupy):
    X, y = generate_problem("log_loss")
    gpu, cpu = (schuss.train(X, y).update(X, y, device=device, batch_size=4) for device in ("cuda", "cpu"))
    assert_same_model(gpu, cpu)


def test_ctrl_c_ends_a_long_epoch(cupy):
    X = cupy.random.default_rng(0).standard_normal((20_000_000, 3), dtype=np.float32)
    options = {"device": "cuda", "optimizer": "sgd", "batch_size": 1, "learning_rate": 1e-3, "epochs": 1}
    schuss.train(X[:100], X[:100, 0], **options)
    threading.Timer(3, signal.raise_signal, [signal.SIGINT]).start()
    began = time.perf_counter()
    with pytest.raises(KeyboardInterrupt):
        schuss.train(X, X[:, 0], **options)
    assert time.perf_counter() - began < 15  # half of the epoch
