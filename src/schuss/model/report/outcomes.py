"""What "actual" and "expected" mean for each kind of model."""

import numpy as np

from schuss.data.blocks import Array, Block
from schuss.data.device import to_host
from schuss.features.encoder import Encoder
from schuss.formulas.links import apply_target_function
from schuss.model import outputs
from schuss.model.explanation.shapes import describe_second_class
from schuss.model.report.grouped_sums import RowOutcomes
from schuss.plots.figures import shorten_text
from schuss.training.result import FitResult


def has_exposure(encoder: Encoder, fit: FitResult) -> bool:
    """Return whether the model predicts a rate times each row's exposure."""
    return bool(encoder.outcome.exposure) and fit.link == "log"


def get_quantile(fit: FitResult) -> float | None:
    """Return the quantile that the model predicts, or None if it is not a quantile regression."""
    return fit.loss.get_parameters()["quantile"] if fit.loss is not None and fit.loss_name == "quantile" else None


def compute_row_outcomes(encoder: Encoder, fit: FitResult, block: Block, scores: Array) -> RowOutcomes:
    """Return the outcomes of labeled rows, as `describe_quantity` names them."""
    target = to_host(block.target)
    weight = np.ones(len(target)) if block.weight is None else to_host(block.weight)
    if outputs.is_classifier(fit):
        return RowOutcomes(weight, *_compute_class_outcomes(fit, target, scores))
    prediction = outputs.predict_values(scores, fit.link)
    if (quantile := get_quantile(fit)) is not None:
        return RowOutcomes(weight, (target <= prediction).astype(float), np.full(len(target), quantile), prediction)
    if (function := fit.objective_spec.target_transform.function) is not None:
        # The model estimates the mean of the transformed target. Its inverse is below the target's mean.
        return RowOutcomes(weight, apply_target_function(target, function), scores[:, 0], prediction)
    if has_exposure(encoder, fit) and block.offset is not None:
        exposure = np.exp(to_host(block.offset))
        rate = prediction / exposure
        return RowOutcomes(weight * exposure, target / exposure, rate, rate)
    return RowOutcomes(weight, target, prediction, prediction)


def _compute_class_outcomes(fit: FitResult, target: Array, scores: Array) -> tuple[Array, Array, Array]:
    """Return the actual, the expected and the ranked value of the second class, or of being right among more."""
    class_indices = outputs.predict_class_indices(scores)
    if scores.shape[1] == 1:
        if not outputs.has_probabilities(fit):
            return target, class_indices.astype(float), scores[:, 0]
        probability = outputs.compute_probabilities(scores, fit.link)[:, 1]
        return target, probability, probability
    is_correct = (class_indices == target).astype(float)
    if not outputs.has_probabilities(fit):
        return is_correct, np.ones(len(target)), scores.max(axis=1)
    confidence = outputs.compute_probabilities(scores, fit.link).max(axis=1)
    return is_correct, confidence, confidence


def is_expectation_predicted(fit: FitResult) -> bool:
    """Return whether the prediction by which rows are ranked is their expected value."""
    return outputs.has_probabilities(fit) if outputs.is_classifier(fit) else get_quantile(fit) is None


def describe_quantity(encoder: Encoder, fit: FitResult) -> str:
    """Return the name of the mean outcome, for an axis."""
    if encoder.classes is not None:
        return f"share of {describe_second_class(encoder, 18)}" if len(encoder.classes) == 2 else "accuracy"
    if get_quantile(fit) is not None:
        return "share of rows below the prediction"
    name = shorten_text(encoder.target_name, 18)
    if (function := fit.objective_spec.target_transform.function) is not None:
        return f"mean {function} {name}"
    return f"{name} per exposure" if has_exposure(encoder, fit) else f"mean {name}"
