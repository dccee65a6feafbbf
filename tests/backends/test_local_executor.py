"""Queries give the same sums however the rows are divided among threads."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from textbook import generate_data

from schuss.backends import reductions
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.local_executor import LocalExecutor
from schuss.backends.queries import DataFit, EvaluationPoint, TargetTransform
from schuss.data.blocks import Block, MemorySource
from schuss.formulas.losses import LogLoss


@pytest.mark.parametrize("thread_count", [1, 2, 4, 16])
def test_pickled_query_matches_numpy(thread_count):
    X, y = generate_data("log_loss", row_count=300_000)
    y = y.astype(float)
    params = np.linspace(-1, 1, X.shape[1] + 1)[None]
    point = EvaluationPoint(DataFit(LogLoss(), TargetTransform(2)), params)
    query, point = pickle.loads(pickle.dumps((reductions.compute_loss_and_gradient, point)))
    assert query is reductions.compute_loss_and_gradient
    with LocalExecutor(MemorySource(Block(X, y)), CpuOperator, thread_count) as executor:
        assert len(executor.chunks) == thread_count
        loss, _, gradient = executor.map_reduce(query, point)
    scores = X @ params[0, :-1] + params[0, -1]
    residuals = expit(scores) - y
    assert_allclose(loss, (np.logaddexp(0, scores) - y * scores).sum(), rtol=1e-12)
    assert_allclose(gradient[0], [*(residuals @ X), residuals.sum()], rtol=1e-10)


def test_interface_modules_import_no_backend():
    script = """
import sys
from schuss.backends import executor, local_executor, reductions, sampled_hessian
print([name for name in sys.modules if name.startswith(("schuss.backends.cpu", "schuss.backends.cuda", "numba"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
