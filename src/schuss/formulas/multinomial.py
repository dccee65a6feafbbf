"""The multinomial log loss: the cross-entropy of the softmax of a row's scores.

With scores ``z``, probabilities ``p = softmax(z)`` and a row of class ``y``::

    value = log(sum(exp(z))) - z[y]
    derivative = p - onehot(y)
    Hessian = diag(p) - p p'

``p`` determines the Hessian, so wherever a scalar loss stores its curvatures, this one stores ``p``. Kernels inline
the functions on one row. `compute_softmax` and `compute_log_softmax` take all rows at once, for prediction.
"""

from dataclasses import dataclass

import numpy as np

from schuss.formulas.elementary import exp
from schuss.formulas.formula import Array
from schuss.formulas.loss_base import Loss, approximate_log1p
from schuss.formulas.losses import LogLoss


def _find_argmax(values: Array) -> int:
    """Return the index of the first maximum. `numpy.argmax` is not available in every backend's kernels."""
    index = 0
    for k in range(len(values)):
        if values[k] > values[index]:
            index = k
    return index


def compute_softmax_loss(scores: Array, label: int, derivatives: Array, probabilities: Array) -> float:
    """Return one row's loss; store its ``derivatives`` and ``probabilities``. Each array has shape (classes,)."""
    top = _find_argmax(scores)
    max_score = scores[top]
    # The sum omits the top class's term of 1, so that a loss or derivative near 0 keeps its relative accuracy.
    other_sum = 0.0
    for k in range(len(scores)):
        probabilities[k] = exp(scores[k] - max_score)
        other_sum += 0.0 if k == top else probabilities[k]
    for k in range(len(scores)):
        probabilities[k] /= 1 + other_sum
        derivatives[k] = probabilities[k]
    derivatives[label] = -other_sum / (1 + other_sum) if label == top else derivatives[label] - 1
    value: float = scores[top] - scores[label] + approximate_log1p(other_sum)
    return value


def compute_class_variance[T: (float, Array)](probability: T) -> T:
    """Return ``p * (1 - p)``, a diagonal entry of the Hessian."""
    variance: T = probability * (1 - probability)
    return variance


def center_score_changes(changes: Array, intercept: Array, probabilities: Array) -> None:
    """Replace one row's ``changes`` by ``v - p @ v``, for ``v = changes + intercept``.

    The Hessian times ``v`` is ``p`` times the result.
    """
    # Differences from the most probable class avoid cancellation when its probability is near 1.
    top = _find_argmax(probabilities)
    origin = changes[top] + intercept[top]
    mean = 0.0
    for k in range(len(changes)):
        changes[k] = 0.0 if k == top else changes[k] + intercept[k] - origin
        mean += probabilities[k] * changes[k]
    for k in range(len(changes)):
        changes[k] -= mean


def compute_softmax(scores: Array) -> Array:
    """Return the probabilities for ``scores`` of shape ``(row_count, class_count)``."""
    probabilities: Array = np.exp(scores - scores.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return probabilities


def compute_log_softmax(scores: Array) -> Array:
    """Return the logarithm of `compute_softmax`, which stays finite where a probability underflows."""
    shifted: Array = scores - scores.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


@dataclass(frozen=True)
class MultinomialLoss(LogLoss):
    """What the backends evaluate for `LogLoss` on three or more classes. No option names it, and no file stores it."""

    is_multinomial = True
    max_curvature = 0.5

    def compute_hessian_diagonal(self, curvatures: Array) -> Array:
        """Return `compute_class_variance` of the probabilities, to full relative accuracy even near 1."""
        is_dominant = curvatures > 0.5
        other_sum = (curvatures * ~is_dominant).sum(axis=1, keepdims=True)
        diagonal: Array = curvatures * np.where(is_dominant, other_sum, 1 - curvatures)
        return diagonal


_MULTINOMIAL_LOSS = MultinomialLoss()


def resolve_loss(loss: Loss, class_count: int) -> Loss:
    """Return the loss to evaluate on ``class_count`` classes. Every loss but `LogLoss` is applied one-vs-rest."""
    return _MULTINOMIAL_LOSS if class_count > 2 and isinstance(loss, LogLoss) else loss
