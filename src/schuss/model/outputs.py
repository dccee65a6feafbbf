"""Convert scores of shape (rows, outputs) to predictions and probabilities. A binary classifier has one output."""

import numpy as np

from schuss.data.blocks import Array
from schuss.data.device import to_host
from schuss.errors import OptionError, format_option
from schuss.formulas.links import apply_inverse_link
from schuss.formulas.multinomial import compute_log_softmax, compute_softmax
from schuss.options import FINITE, UNIT_INTERVAL, check_value
from schuss.training.result import FitResult

LOGISTIC_LINKS = ("logit", "proportion")


def is_classifier(fit: FitResult) -> bool:
    """Return whether the scores of ``fit`` stand for classes."""
    return fit.link in ("logit", "margin")


def has_probabilities(fit: FitResult) -> bool:
    """Return whether the loss of ``fit`` defines probabilities: of classes, or of a trial's failure and success."""
    return fit.link in LOGISTIC_LINKS or fit.loss_name == "modified_huber"


def check_has_probabilities(fit: FitResult) -> None:
    """Raise `OptionError` unless `has_probabilities`."""
    if not has_probabilities(fit):
        raise OptionError(
            f"A model with the loss {fit.loss_name!r} has no probabilities. "
            f"Train a classifier with {format_option('loss', 'log_loss')} "
            f"or {format_option('loss', 'modified_huber')}."
        )


def predict_values(scores: Array, link: str) -> Array:
    """Return a regression's predictions: the inverse link of the scores."""
    return apply_inverse_link(scores[:, 0], link)


def predict_class_indices(scores: Array) -> Array:
    """Return the index of each row's predicted class."""
    return (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)


def check_threshold(fit: FitResult, threshold: float | None) -> None:
    """Raise `OptionError` unless ``threshold`` is None, or is valid for `apply_threshold`."""
    if threshold is None:
        return
    if not is_classifier(fit) or len(fit.intercept) > 1:
        subject = f"has {len(fit.intercept):,} classes" if is_classifier(fit) else "is a regression"
        raise OptionError(f"{format_option('threshold')} needs a model of two classes, but this one {subject}.")
    check_value("threshold", threshold, UNIT_INTERVAL if has_probabilities(fit) else FINITE)


def apply_threshold(scores: Array, fit: FitResult, threshold: float | None) -> Array:
    """Return each row's class index: 1 if its probability, or without one its score, is at least ``threshold``."""
    if threshold is None:
        return predict_class_indices(scores)
    values = compute_probabilities(scores, fit.link)[:, 1] if has_probabilities(fit) else scores[:, 0]
    return (values >= threshold).astype(np.intp)


def get_labels(class_indices: Array, classes: Array) -> Array:
    """Return each row's label. A GPU array can hold only numbers, so other labels are on the host."""
    if classes.dtype.kind in "biuf":
        return np.asarray(classes, like=class_indices).take(class_indices)
    return classes[to_host(class_indices)]


def compute_probabilities(scores: Array, link: str) -> Array:
    """Return an array of shape (rows, classes). Any ``link`` but `LOGISTIC_LINKS` means the modified Huber loss."""
    if link not in LOGISTIC_LINKS:
        return _compute_huber_probabilities(scores)
    if scores.shape[1] > 1:
        return compute_softmax(scores)
    # Class-major order makes each class contiguous, which halves the time.
    probabilities: Array = np.empty_like(scores, float, shape=(2, len(scores)), order="C")
    # A class's probability is 1 / (1 + the odds against it), which is also right for infinite odds.
    with np.errstate(over="ignore", divide="ignore"):
        np.exp(scores[:, 0], out=probabilities[0], dtype=float)
        np.reciprocal(probabilities[0], out=probabilities[1])
    probabilities += 1
    np.reciprocal(probabilities, out=probabilities)
    return probabilities.T


def compute_log_probabilities(scores: Array, link: str) -> Array:
    """Return the logarithm of `compute_probabilities`. Under the log loss it is finite where that underflows."""
    if link not in LOGISTIC_LINKS:
        with np.errstate(divide="ignore"):
            return np.log(_compute_huber_probabilities(scores))
    if scores.shape[1] > 1:
        return compute_log_softmax(scores)
    log_probabilities: Array = np.minimum(_expand_binary_scores(scores), 0)
    log_probabilities -= np.log1p(np.exp(-np.abs(scores)))
    return log_probabilities


def _expand_binary_scores(scores: Array) -> Array:
    """Return a score for each class. The first of two classes has the negated score of the second."""
    return np.concatenate([-scores, scores], axis=1) if scores.shape[1] == 1 else scores


def _compute_huber_probabilities(scores: Array) -> Array:
    """Clip the scores to [-1, 1], add 1 and normalize, as scikit-learn does. A row of zeros becomes uniform."""
    probabilities: Array = _expand_binary_scores(scores).clip(-1, 1) + 1
    probabilities[~probabilities.any(axis=1)] = 1
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return probabilities
