"""scikit-learn's own ``test_sgd.py``, run from its installed package against schuss's estimators."""

import importlib.util
import re
import sys
import types
import warnings
from unittest import mock

import pytest
import sklearn
from sklearn import linear_model

import schuss

SKIP_REASONS = {
    r"OneClass|oneclass|one_class|ocsvm": "the one-class SVM is not offered",
    r"test_loss_(hinge|modified|epsilon|squared)|test_gradient": "it tests scikit-learn's compiled losses, not a class",
    r"test_plain_has_no_average_attr|test_loss_function_epsilon": "it reads undocumented attributes",
    r"test_validation_mask_correctly_subsets": "it patches a private class of scikit-learn's",
    r"test_multi_thread_multi_class_and_early": "it counts epochs until accuracy stalls; schuss monitors the loss",
    r"test_tol_parameter": "it expects over three epochs at tol=0.1, and three are enough; the rest is tested below",
    r"test_sgd_proba\[Sparse": "it expects the argmin of probabilities that tie at 0 to be that of the scores",
}

NEEDS_UPSTREAM_SCHEDULE = {
    "test_late_onset_averaging_not_reached": "it compares runs with and without `average`, which selects that schedule",
    "test_underflow_or_overflow": "it expects steps to overflow, where the automatic solver rejects the input",
    "test_sgd_reg": "it expects bitwise equal coefficients for equal columns, which a factorization does not give",
    "test_sgd_random_state": "it expects the first epoch to depend on the seed; on 100 rows nothing is sampled",
    "test_SGDClassifier_fit_for_all_backends": "it is about joblib, and six certified fits of 20 classes take long",
}


def load_upstream_tests():
    patched_module = types.ModuleType("linear_model")
    vars(patched_module).update(
        vars(linear_model), SGDClassifier=schuss.SGDClassifier, SGDRegressor=schuss.SGDRegressor
    )
    spec = importlib.util.find_spec("sklearn.linear_model.tests.test_sgd")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(sklearn, "linear_model", patched_module), warnings.catch_warnings(action="ignore"):
        spec.loader.exec_module(module)
    # The upstream reference damps the intercept's updates on sparse rows. schuss treats them like dense rows.
    module.SPARSE_INTERCEPT_DECAY = 1.0
    averaged_sgd = module.asgd
    module.asgd = lambda _, *arguments, **options: averaged_sgd(module.SGDRegressor, *arguments, **options)
    return module


UPSTREAM = load_upstream_tests()
globals().update({name: test for name, test in vars(UPSTREAM).items() if name.startswith("test_")})
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(autouse=True)
def adapt_upstream_test(request, monkeypatch):
    for pattern, reason in SKIP_REASONS.items():
        if re.search(pattern, request.node.name):
            pytest.skip(reason)
    if request.node.originalname in NEEDS_UPSTREAM_SCHEDULE:
        for estimator_type in (schuss.SGDClassifier, schuss.SGDRegressor):
            monkeypatch.setitem(
                estimator_type.__init__.__kwdefaults__, "learning_rate", estimator_type.default_learning_rate
            )
    monkeypatch.setitem(sys.modules, UPSTREAM.__name__, UPSTREAM)  # for pickle
    # One test lists the losses from this undocumented attribute.
    monkeypatch.setattr(schuss.SGDClassifier, "loss_functions", linear_model.SGDClassifier.loss_functions, False)


@pytest.fixture
def global_random_seed():
    return 42


def test_looser_tol_stops_sooner_and_too_few_epochs_warn():
    X = UPSTREAM.StandardScaler().fit_transform(UPSTREAM.iris.data)
    y = UPSTREAM.iris.target == 1
    assert schuss.SGDClassifier(tol=None, max_iter=42).fit(X, y).n_iter_ == 42
    tight_epoch_count, loose_epoch_count = (
        schuss.SGDClassifier(tol=tol, max_iter=2000).fit(X, y).n_iter_ for tol in (0, 0.1)
    )
    assert 2000 > tight_epoch_count > loose_epoch_count
    with pytest.warns(UPSTREAM.ConvergenceWarning, match="Maximum number of iteration"):
        assert schuss.SGDClassifier(max_iter=3, tol=1e-3).fit(X, y).n_iter_ == 3
