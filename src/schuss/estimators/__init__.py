"""scikit-learn's SGD estimators. They translate its parameters and attributes, and `schuss.training` does the work."""

from schuss.estimators.additive import AdditiveClassifier, AdditiveRegressor
from schuss.estimators.classifier import SGDClassifier
from schuss.estimators.mlp import MLPClassifier, MLPRegressor
from schuss.estimators.regressor import SGDRegressor

__all__ = ["AdditiveClassifier", "AdditiveRegressor", "MLPClassifier", "MLPRegressor", "SGDClassifier", "SGDRegressor"]
