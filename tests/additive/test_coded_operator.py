"""The kernels on bin codes, against NumPy on the expanded matrix."""

import numpy as np
import pytest
from additive_data import add_text, compute_basis_columns, make_table, to_dense

import schuss
from schuss.backends.block_operator import SampledRows
from schuss.backends.cpu.coded.expansion import expand_features
from schuss.backends.cpu.coded.operator import CodedOperator
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.queries import DiagonalMetric, HessianSample
from schuss.features.datasets import open_update_data
from schuss.formulas.losses import LogLoss
from schuss.formulas.multinomial import resolve_loss
from schuss.options import Settings

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")


@pytest.fixture(scope="module", params=["numbers", "text"])
def case(request):
    """A model, new rows with values beyond the training range, their operator, and their expanded columns."""
    tables = []
    for seed in (0, 1):
        table, score, rng = make_table(400, seed)
        tables.append(add_text(table, rng) if request.param == "text" else table)
    table, new_table = tables
    new_table.loc[:3, ["x", "z", "u"]] *= 50
    pairs = ["u:v", "x:kind", "gaps:count", "z:gaps"]
    model = schuss.train(table, score, model="additive", interactions=pairs, linear_features=["u"])
    with open_update_data(model.encoder, new_table, score, Settings.parse({}), extend_vocabulary=False) as (_, source):
        operator = CodedOperator(CpuOperator(source.load_block(0)), model.fit.additive.basis)
    return model, new_table, operator, compute_basis_columns(model, new_table)


def assert_close(actual, expected):
    """Codes are float32."""
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def test_scores_and_their_transpose(case):
    _, _, operator, X = case
    rng = np.random.default_rng(0)
    rows = np.sort(rng.choice(len(X), 300, replace=False)).astype(np.uint32)
    design = np.column_stack([X, np.ones(len(X))])[rows]
    params = rng.normal(size=(3, design.shape[1]))
    factors = rng.normal(size=(len(rows), 3))
    assert_close(operator.compute_scores(rows, params), design @ params.T)
    assert_close(operator.accumulate_rows(rows, factors), factors.T @ design)


def test_softmax_hessian_product(case):
    _, _, operator, X = case
    rng = np.random.default_rng(1)
    design = np.column_stack([X, np.ones(len(X))])
    probabilities = rng.dirichlet(np.ones(3), len(X))
    weights = rng.random(len(X))
    vector = rng.normal(size=(3, design.shape[1]))
    hessians = probabilities[:, :, None] * (np.eye(3) - probabilities[:, None])
    expected = np.einsum("i,ikl,il,ij->kj", weights, hessians, design @ vector.T, design, optimize=True)
    sampled = SampledRows(operator.get_all_rows(), weights, probabilities)
    assert_close(operator.multiply_hessian(sampled, vector, resolve_loss(LogLoss(), 3)), expected)


@pytest.mark.parametrize("margin_counts", [(1,), (0, 1, 2)])
@pytest.mark.parametrize("step", [1, 3])
def test_gram_matrix(case, margin_counts, step):
    _, _, operator, X = case
    rng = np.random.default_rng(2)
    tables = [table for table in operator.basis.tables if len(table.margins) in margin_counts]
    columns = np.sort(np.concatenate([table.parameter_indices for table in tables]))[::step]
    center = rng.normal(size=X.shape[1])
    weights = rng.random(len(X))
    design = np.column_stack([(X - center)[:, columns], np.ones(len(X))])
    sample = HessianSample(None, DiagonalMetric(center, center, center > 0), 0, None)
    assert_close(operator.compute_gram(operator.get_all_rows(), weights, columns, sample), design.T * weights @ design)


def test_expanded_features_equal_those_of_prediction(case):
    model, table, operator, _ = case
    features = expand_features(operator.basis, operator.block.X)
    dense = np.zeros(features.shape)
    dense[np.repeat(np.arange(len(dense)), np.diff(features.indptr)), features.indices] = features.data
    assert_close(dense, to_dense(model.transform(table)))
