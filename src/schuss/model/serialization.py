"""Write a model to an archive, and read it back with its encoder, fit and metrics checked against each other."""

import dataclasses
import math
from typing import NamedTuple

from schuss import archive
from schuss.features.datasets import encoder_from_dict
from schuss.features.encoder import Encoder
from schuss.inference.result import Inference
from schuss.model.metrics import Metrics
from schuss.model.outputs import is_classifier
from schuss.network.serialization import network_fit_from_dict, network_to_dict
from schuss.schema import check_array, check_field, parse_record
from schuss.training.result import FitResult
from schuss.training.serialization.fit_record import fit_from_dict, fit_to_dict


class SavedModel(NamedTuple):
    """The content of a model file."""

    encoder: Encoder
    fit: FitResult
    validation_metrics: Metrics | None


def write_model(path: archive.FilePath, model: SavedModel) -> None:
    """Write ``model`` to ``path`` atomically."""
    record: dict[str, object] = {"encoder": model.encoder.to_dict(), "validation": model.validation_metrics}
    if model.fit.additive is None:
        record["fit"], arrays = fit_to_dict(model.fit)
    else:
        from schuss.additive.result import additive_to_dict, to_solver_fit

        record["fit"], arrays = fit_to_dict(to_solver_fit(model.fit))
        record["additive"], additive_arrays = additive_to_dict(model.fit)
        arrays |= additive_arrays
    if model.fit.network is not None:
        record["network"], network_arrays = network_to_dict(model.fit)
        arrays |= network_arrays
    if (inference := model.fit.inference) is not None:
        record["inference"] = inference.to_dict()
        arrays |= inference.to_arrays()
    archive.write_archive(path, "model", record, arrays)


def read_model(path: archive.FilePath) -> SavedModel:
    """Return the model in ``path``, or raise `ModelFileError`."""
    record, arrays = archive.read_archive(path, "model")
    with archive.translate_parse_errors(path):
        encoder = encoder_from_dict(record["encoder"])
        if "network" in record:
            fit = network_fit_from_dict(record["fit"], record["network"], arrays)
        else:
            fit = fit_from_dict(record["fit"], arrays)
        is_additive = getattr(encoder, "is_additive", False)
        check_field("encoder.is_additive", is_additive, is_additive == ("additive" in record), str(not is_additive))
        if is_additive:
            from schuss.additive.result import additive_from_dict

            fit = additive_from_dict(fit, encoder, record["additive"], arrays)
        _check_fit_matches_encoder(fit, encoder)
        if "inference" in record:
            fit = dataclasses.replace(fit, inference=Inference.from_dict(record["inference"], arrays, encoder, fit))
        return SavedModel(encoder, fit, _parse_metrics(record.get("validation")))


def _check_fit_matches_encoder(fit: FitResult, encoder: Encoder) -> None:
    """Raise `ModelFileError` unless both have the same features, classes and task."""
    check_array("coef", fit.coef, (None, encoder.feature_count if fit.network is None else 0))
    if fit.network is not None:
        count = fit.network.inputs.feature_count
        check_field("network", count, count == encoder.feature_count, f"{encoder.feature_count} features")
    class_count = 0 if encoder.classes is None else len(encoder.classes)
    transform = fit.objective_spec.target_transform
    check_field("fit.labels.classes", transform.class_count, transform.class_count == class_count, str(class_count))
    check_field("fit.labels.center", transform.center, math.isfinite(transform.center), "a finite number")
    if class_count:
        # An update uses the transformed targets as class indices.
        check_field("fit.labels.center", transform.center, transform.center == 0, "0 for a classifier")
        check_field("fit.labels.unit", transform.unit, transform.unit == 1, "1 for a classifier")
    task = "classification" if class_count else "regression"
    check_field("fit.link", fit.link, is_classifier(fit) == (class_count > 0), f"a link for {task}")


def _parse_metrics(record: object) -> Metrics | None:
    """Return the validation metrics. The counts among them stay integers."""
    if record is None:
        return None
    metrics = parse_record(record, dict[str, int | float], "validation")
    row_count = metrics.get("rows")
    check_field("validation.rows", row_count, isinstance(row_count, int) and row_count >= 1, "a positive integer")
    return metrics
