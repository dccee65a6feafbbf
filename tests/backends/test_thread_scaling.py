"""At 16 threads the work is divided 16 ways, whatever the machine's core count, and the results stay the same."""

import collections
import contextlib
import os
import threading

import numpy as np
import pytest

import schuss
from schuss import parallel
from schuss.backends.selection import open_executor
from schuss.data.block_store import store_blocks
from schuss.data.blocks import Block
from schuss.features.batch_reader import map_batches
from schuss.options import Settings

THREAD_COUNT = 16
BARRIER_TIMEOUT = 30


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400_000, 10))
    return X, X[:, :3] + rng.standard_normal((len(X), 3))


@pytest.fixture
def count_threads(monkeypatch):
    """Return a function that gives the most threads, the caller included, that ran one closure of some name."""
    functions = []
    pool = parallel._get_pool(os.getpid())
    submit = pool.submit

    def record_call(wrapper, function, args):
        functions.append(function)
        return submit(wrapper, function, args)

    def count_threads(name):
        counts = collections.Counter(function for function in functions if function.__name__ == name)
        return 1 + max(counts.values(), default=0)

    monkeypatch.setattr(pool, "submit", record_call)
    monkeypatch.setattr(parallel, "count_cores", lambda: THREAD_COUNT)
    return count_threads


@pytest.mark.parametrize(("memory", "is_resident"), [("1GB", True), ("96MB", False)])
def test_pass_gives_each_thread_an_equal_share_of_rows(memory, is_resident):
    row_count = 2_000_000
    barrier = threading.Barrier(THREAD_COUNT, timeout=BARRIER_TIMEOUT)
    row_counts = collections.Counter()

    def sum_targets(operator):
        if threading.get_ident() not in row_counts:
            barrier.wait()  # raises unless all the threads run at once
        row_counts[threading.get_ident()] += operator.block.row_count
        assert operator.block.target[0] == operator.first_row
        return operator.block.target.sum()

    settings = Settings.parse({"memory": memory, "threads": THREAD_COUNT, "shuffle": False})
    block = Block(np.zeros((row_count, 2)), np.arange(row_count, dtype=float))
    with contextlib.ExitStack() as stack:
        source = store_blocks([block], row_count, settings, stack)
        assert source.is_resident == is_resident
        total = stack.enter_context(open_executor(source, settings, 1)).map_reduce(sum_targets)
    assert total == row_count * (row_count - 1) / 2
    assert len(row_counts) == THREAD_COUNT
    assert max(row_counts.values()) < 1.6 * row_count / THREAD_COUNT


@pytest.mark.parametrize(("memory", "expected_count"), [("1GB", 16), ("300MB", 6), ("20MB", 2)])
def test_reading_uses_the_threads_that_memory_allows(memory, expected_count):
    barrier = threading.Barrier(expected_count, timeout=BARRIER_TIMEOUT)

    def get_thread_id(_):
        barrier.wait()
        return threading.get_ident()

    settings = Settings.parse({"memory": memory, "threads": THREAD_COUNT})
    assert len(set(map_batches(get_thread_id, range(expected_count), settings))) == expected_count


@pytest.mark.parametrize(
    "options",
    [{}, {"alpha": 1e-3, "l1_ratio": 1}, {"optimizer": "gd", "epochs": 3}, {"memory": "96MB"}],
    ids=["newton", "lasso", "gd", "streamed"],
)
def test_training_uses_every_thread(rows, count_threads, options):
    X, scores = rows
    expected = schuss.train(X, scores[:, 0] > 0, threads=1, **options)
    model = schuss.train(X, scores[:, 0] > 0, threads=THREAD_COUNT, **options)
    assert count_threads("reduce_thread_results") == THREAD_COUNT
    assert model.objective == pytest.approx(expected.objective, rel=1e-4)
    assert model.converged == expected.converged


def test_classes_of_hinge_loss_share_the_threads(rows, count_threads):
    X, scores = rows
    expected = schuss.train(X, scores.argmax(axis=1), loss="hinge", threads=1)
    model = schuss.train(X, scores.argmax(axis=1), loss="hinge", threads=THREAD_COUNT)
    assert count_threads("process_pending_items") == THREAD_COUNT // 3
    assert model.converged
    assert model.objective == pytest.approx(expected.objective, rel=1e-4)


def test_network_divides_each_batch_between_all_threads(count_threads):
    X = np.random.default_rng(0).standard_normal((1024, 200))
    options = {"model": "mlp", "hidden_sizes": 256, "optimizer": "sgd", "learning_rate": 0.01, "batch_size": 512}
    expected = schuss.train(X, X[:, 0], epochs=1, threads=1, **options)
    model = schuss.train(X, X[:, 0], epochs=1, threads=THREAD_COUNT, **options)
    assert count_threads("run_thread") == THREAD_COUNT
    np.testing.assert_allclose(model.layers[0].weights, expected.layers[0].weights, atol=1e-6)


def test_scoring_uses_every_thread(count_threads):
    X = np.random.default_rng(0).standard_normal((70_000, 100), np.float32)
    model = schuss.train(X[:3000], X[:3000, 0])
    predictions = model.predict(X)
    assert count_threads("process_pending_items") == THREAD_COUNT
    np.testing.assert_allclose(predictions, X @ model.coef + model.intercept, atol=1e-9)
