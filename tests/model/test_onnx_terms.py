"""An exported graph reproduces splines and pairs in ONNX Runtime."""

import pytest
from policy_data import COLUMNS, FAMILIES, NEW_POLICIES, OPTIONS_BY_TARGET, POLICIES, train_model
from test_onnx import assert_reproduces, run_graph

import schuss

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", OPTIONS_BY_TARGET)
def test_graph_reproduces_model_with_pairs(family, target):
    model = train_model(family, target)
    outputs = run_graph(model.to_onnx(), NEW_POLICIES)
    assert_reproduces(model, outputs, NEW_POLICIES)
    assert outputs["unseen"].nonzero()[0].tolist() == [0]


def test_graph_extrapolates_linear_feature_and_reproduces_two_valued_number():
    tables = [table.assign(flag=2.0 * table["garaged"]) for table in (POLICIES, NEW_POLICIES)]
    features = [*COLUMNS[:2], "flag"]
    model = schuss.train(tables[0], "cost", model="additive", features=features, linear_features=["age"])
    assert_reproduces(model, run_graph(model.to_onnx(), tables[1]), tables[1])
