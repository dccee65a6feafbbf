"""Training copies no data, reuses compiled kernels, and works in threads, forks and read-only installations."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from textbook import generate_data
from threadpoolctl import threadpool_info, threadpool_limits

import schuss

PRINT_COMPILED_FUNCTIONS = """
import numpy as np, scipy.sparse, schuss
from numba.core import event
X = np.random.default_rng(0).normal(size=(90, 5))
with event.install_recorder("numba:run_pass") as passes:
    for rows in (X, scipy.sparse.csr_array(X)):
        for options in ({}, {"optimizer": "adam"}, {"optimizer": "sgd", "batch_size": 1}):
            for y in (X[:, 0] + X[:, 1] ** 2, np.array(list("abc"))[np.arange(90) % 3]):
                schuss.train(rows, y, **options).predict(rows)
print(sorted({record.data["qualname"] for _, record in passes.buffer}))
"""


def run_python(script, **environment):
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("options", [{}, {"optimizer": "sgd", "batch_size": 1, "epochs": 2}], ids=str)
@pytest.mark.parametrize("storage", [np.asarray, np.float32, sparse.csr_array])
def test_rows_are_not_copied(storage, options, standardize):
    X, y = generate_data("log_loss", row_count=40_000, feature_count=100)
    X = storage(X)
    schuss.train(X, y, standardize=standardize, **options)  # compiling takes memory too
    tracemalloc.start()
    schuss.train(X, y, standardize=standardize, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (X.data if sparse.issparse(X) else X).nbytes * 0.6


def test_second_process_compiles_nothing():
    run_python(PRINT_COMPILED_FUNCTIONS)
    assert run_python(PRINT_COMPILED_FUNCTIONS) == "[]"


def train_coef(optimizer):
    return schuss.train(*generate_data("log_loss", row_count=60_000), optimizer=optimizer, epochs=9, threads=2).coef


def test_concurrent_fits_match_serial_fits():
    optimizers = ["auto", "adam"] * 3
    with ThreadPoolExecutor(3) as pool:
        assert_array_equal(list(pool.map(train_coef, optimizers)), list(map(train_coef, optimizers)))


def test_concurrent_fits_restore_blas_thread_count():
    def get_blas_thread_counts():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    initial_counts = get_blas_thread_counts()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train_coef, ["auto"] * 12))
        assert get_blas_thread_counts() == initial_counts
        with threadpool_limits(1):
            assert get_blas_thread_counts() <= {1}


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_trains():
    expected = train_coef("auto")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(train_coef, ["auto"]).get(60), expected)


def test_training_needs_no_writable_directory(tmp_path):
    package = tmp_path / "schuss"
    regular_file = tmp_path / "file"
    shutil.copytree(Path(schuss.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # A regular file in place of a directory prevents writes even by the superuser, unlike permissions.
    for path in [regular_file, *(module.with_name("__pycache__") for module in package.rglob("__init__.py"))]:
        path.touch()
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(regular_file))
    script = """
import schuss
model = schuss.train([[1], [2]], [2, 3], learning_rate=0.1, batch_size=1, epochs=1, shuffle=False, standardize=False)
print(schuss.__path__[0], round(model.coef[0], 9))
"""
    assert run_python(script, PYTHONPATH=str(tmp_path), **environment) == f"{package} 1.12"
