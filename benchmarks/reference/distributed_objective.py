"""The logistic objective on Dask arrays, for data too large to copy to the client."""

import dask
import numpy as np
from scipy.special import expit

NEWTON_STEP_COUNT = 5


class DistributedObjective:
    """The logistic objective at ``alpha = 1 / row_count``, and its minimum. ``params`` ends with the intercept."""

    def __init__(self, client, X, y):
        self.client = client
        self.X = X
        self.y = y
        self.minimum = self.compute_value(self._run_newton())

    def compute_value(self, params):
        """Return the objective at ``params``."""
        (loss_sum,) = self._map_reduce(_compute_loss_sum, params)
        coef = params[:-1]
        return (loss_sum + coef @ coef / 2) / len(self.y)

    def compute_gap(self, params):
        """Return the relative gap of ``params``."""
        return self.compute_value(params) / self.minimum - 1

    def _run_newton(self):
        """Return the minimizer, from undamped Newton steps."""
        feature_count = self.X.shape[1]
        l2 = np.append(np.ones(feature_count), 0)
        params = np.zeros(feature_count + 1)
        for _ in range(NEWTON_STEP_COUNT):
            gradient, hessian = self._map_reduce(_compute_gradient_and_hessian, params)
            params = params - np.linalg.solve(hessian + np.diag(l2), gradient + l2 * params)
        return params

    def _map_reduce(self, function, params):
        """Sum each item of the tuple ``function(X, y, params)`` over all partitions."""
        partitions = zip(self.X.to_delayed().ravel(), self.y.to_delayed(), strict=True)
        tasks = [dask.delayed(function)(X, y, params) for X, y in partitions]
        return [sum(terms) for terms in zip(*self.client.compute(tasks, sync=True), strict=True)]


def _compute_loss_sum(X, y, params):
    """Return the summed log loss of one partition, as a 1-tuple."""
    scores = X @ params[:-1] + params[-1]
    return (np.logaddexp(0, (1 - 2 * y) * scores).sum(),)


def _compute_gradient_and_hessian(X, y, params):
    """Return the gradient and the Hessian of the summed log loss of one partition."""
    probabilities = expit(X @ params[:-1] + params[-1])
    X = np.c_[X, np.ones(len(y))]
    gradient = (probabilities - y) @ X
    hessian = (X.T * (probabilities * (1 - probabilities))) @ X
    return gradient, hessian
