"""A model's summary, as text and as JSON-compatible values."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from schuss.errors import escape_control_characters
from schuss.features.encoder import Encoder
from schuss.model.coefficient_table import MAX_SHOWN_CLASSES, format_coefficient_table, select_feature_indices
from schuss.model.explanation.groups import build_term_groups
from schuss.model.explanation.term_table import format_term_table
from schuss.model.metrics import METRIC_LABELS, Metrics
from schuss.network.summary import build_network_dict, describe_network
from schuss.options import NON_NEGATIVE_INTEGER, check_value
from schuss.solvers.convergence import StopReason
from schuss.training.result import FitResult

BARE_KEYWORD = re.compile(r"(?<![`\w])\w+=\d+(\.\d+)?(e[+-]\d+)?")
SUMMARY_METRICS = ("rmse", "r2", "mae", "deviance", "pinball", "log_loss", "accuracy", "auc")
LINK_DESCRIPTIONS = {
    "log": "log link",
    "proportion": "logit link",
    "log_target": "of log(target)",
    "log1p_target": "of log(1 + target)",
}
METRIC_LABEL_BY_LOSS = {
    "mse": "RMSE",
    "squared_error": "RMSE",
    "quantile": "pinball loss",
    "log_loss": "log loss",
    "binomial": "deviance",
    "poisson": "deviance",
    "negative_binomial": "deviance",
    "gamma": "deviance",
    "tweedie": "deviance",
}


def build_summary_dict(encoder: Encoder, fit: FitResult, validation_metrics: Metrics | None) -> dict[str, Any]:
    """Return JSON-compatible values. With three or more classes, the coefficients are keyed by class first."""
    feature_names = list(encoder.feature_names)
    labels = None if encoder.classes is None else encoder.outcome.to_dict()["classes"]

    def key_by_class(values: list[Any]) -> object:
        return values[0] if len(values) == 1 else dict(zip(map(str, labels or ()), values, strict=True))

    scalars = {
        "rows": fit.row_count,
        "alpha": fit.alpha,
        "l1_ratio": fit.l1_ratio,
        "solver": fit.solver,
        "epochs": fit.epochs,
        "objective": fit.objective,
        "converged": fit.converged,
        "stop_reason": fit.stop_reason,
        "gap": fit.gap,
        "certificate": fit.certificate,
        "mean_loss": fit.mean_loss,
        "explained": fit.explained,
        "null_loss": _get_null_loss(fit),
    }
    summary: dict[str, Any] = {"target": encoder.target_name, "classes": labels, "loss": fit.loss_name}
    summary |= _get_row_options(encoder)
    summary |= {name: np.asarray(value).item() for name, value in scalars.items()}
    for key, metrics in (("validation", validation_metrics), ("progressive", fit.progressive_metrics)):
        summary[key] = metrics and {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    if fit.rounds:
        summary["rounds"] = fit.rounds
    if fit.state.is_objective_estimated:
        summary["estimated"] = True
    summary["notes"] = list(encoder.notes)
    if fit.network is not None:
        return summary | {"network": build_network_dict(fit)}
    summary["intercept"] = key_by_class(fit.intercept.tolist())
    summary["coefficients"] = key_by_class([dict(zip(feature_names, row, strict=True)) for row in fit.coef.tolist()])
    if fit.inference is not None:
        from schuss.inference.summary import build_inference_dict  # imports SciPy

        summary["inference"] = build_inference_dict(encoder, fit, fit.inference)
    return summary


def format_summary(encoder: Encoder, fit: FitResult, validation_metrics: Metrics | None, top: int) -> str:
    """Return the fit beside the null model's, how the model was trained, and the ``top`` largest effects."""
    check_value("top", top, NON_NEGATIVE_INTEGER)
    lines = [format_headline(encoder, fit)]
    lines += [f"  {label:12}{text}" for label, text in describe_training(encoder, fit, validation_metrics)]
    if encoder.notes:
        lines += ["", *encoder.notes]
    if fit.network is not None:
        return "\n".join(escape_control_characters(line.rstrip()) for line in lines)
    if term_lines := list(format_term_table(encoder, fit, top)):
        lines += ["", *term_lines]
    if fit.additive is None and fit.inference is None:
        lines += ["", *format_coefficient_table(encoder, fit, top)]
    elif fit.additive is None and fit.inference is not None:
        from schuss.inference.summary import format_inference_tables  # imports SciPy

        lines += ["", *format_inference_tables(encoder, fit, fit.inference, select_feature_indices(encoder, fit, top))]
    elif fit.inference is not None:
        from schuss.inference.summary import format_term_tests  # imports SciPy

        lines += format_term_tests(encoder, fit, fit.inference, top)
    return "\n".join(escape_control_characters(line.rstrip()) for line in lines)


def format_headline(encoder: Encoder, fit: FitResult) -> str:
    """Return the summary's first line."""
    classes = encoder.classes
    subject = encoder.target_name
    if classes is not None:
        subject += f" ({classes[1]} against {classes[0]})" if len(classes) == 2 else f" ({len(classes):,} classes)"
    rows = _format_count(fit.row_count, "row")
    if fit.additive is None:
        return f"Model of {subject} from {_format_count(encoder.feature_count, 'feature')}, trained on {rows}"
    input_counts = [len(group.terms[0].input_columns) for group in build_term_groups(encoder)]
    terms = _format_count(input_counts.count(1), "column")
    if pair_count := input_counts.count(2):
        terms += f" and {_format_count(pair_count, 'pair')}"
    return f"Additive model of {subject} from {terms}, trained on {rows}"


def _get_row_options(encoder: Encoder) -> dict[str, str | bool | None]:
    """Return the source of the weight, offset and exposure: a column's name, True for an array, or None."""
    outcome = encoder.outcome
    return {"weight": outcome.weight, "offset": outcome.offset, "exposure": outcome.exposure}


def _get_null_loss(fit: FitResult) -> float | None:
    """Return the null model's mean loss. A format 1 file holds only the fraction of it that is explained."""
    if fit.null_loss is not None:
        return float(fit.null_loss)
    return None if fit.explained is None or fit.explained == 1 else float(fit.mean_loss / (1 - fit.explained))


def describe_training(
    encoder: Encoder, fit: FitResult, validation_metrics: Metrics | None
) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line under the headline."""
    yield "fit", _describe_fit(fit)
    if validation_metrics:
        yield "validation", _describe_metrics(validation_metrics)
    if fit.progressive_metrics:
        yield "progressive", f"{_describe_metrics(fit.progressive_metrics)}, before the last update learned them"
    yield "loss", _describe_loss(fit)
    for name, source in _get_row_options(encoder).items():
        if source:
            yield name, source if isinstance(source, str) else "given as values, not as a column"
    class_weights = fit.objective_spec.target_transform.class_weights
    if class_weights and encoder.classes is not None:
        pairs = [f"{label} {weight:.3g}" for label, weight in zip(encoder.classes, class_weights, strict=True)]
        if len(pairs) > MAX_SHOWN_CLASSES:
            pairs[MAX_SHOWN_CLASSES:] = ["..."]
        yield "classes", f"weighted {', '.join(pairs)}"
    if fit.network is not None:
        yield from describe_network(fit)
        return
    yield "penalty", _describe_penalty(fit)
    rounds = f", in {_format_count(fit.rounds, 'round')} on a cluster" if fit.rounds else ""
    yield "solver", f"{fit.solver}, {_format_count(fit.epochs, 'epoch')}{rounds}"
    yield "converged", _describe_convergence(fit)
    if fit.inference is not None:
        from schuss.inference.summary import describe_inference  # imports SciPy

        yield from describe_inference(fit.inference)


def _describe_fit(fit: FitResult) -> str:
    """Return the training loss as a metric, with the null model's and the explained fraction if they are known."""
    metric_label = METRIC_LABEL_BY_LOSS.get(fit.loss_name, f"{fit.loss_name} loss")
    text = f"{metric_label} {_format_number(_convert_loss_to_metric(fit.loss_name, fit.mean_loss))}"
    if (null_loss := _get_null_loss(fit)) is not None:
        text += f" (null model {_format_number(_convert_loss_to_metric(fit.loss_name, null_loss))})"
    if fit.explained is not None:
        text += f", {'R2' if metric_label == 'RMSE' else 'D2'} {fit.explained:z.4f}"
    if function := fit.objective_spec.target_transform.function:
        text += f", on the {function} scale"
    rows = "the rows last trained on" if fit.explained is None else "the training rows"
    return f"{text}, on a sample of {rows}" if fit.state.is_objective_estimated else f"{text}, on {rows}"


def list_losses(fit: FitResult, validation_metrics: Metrics | None) -> tuple[dict[str, float], str]:
    """Return the model's and the null model's loss on each set of rows, by label, and the name of that metric."""
    metric_label = METRIC_LABEL_BY_LOSS.get(fit.loss_name, f"{fit.loss_name} loss")
    training_losses = {"training, null model": _get_null_loss(fit), "training": fit.mean_loss}
    losses = {
        label: _convert_loss_to_metric(fit.loss_name, loss)
        for label, loss in training_losses.items()
        if loss is not None
    }
    for name, value in (validation_metrics or {}).items():
        if METRIC_LABELS.get(name.removeprefix("null_")) == metric_label:
            losses["validation, null model" if name.startswith("null_") else "validation"] = value
    order = ["training, null model", "training", "validation, null model", "validation"]
    return {label: losses[label] for label in order if label in losses}, metric_label


def _convert_loss_to_metric(loss_name: str, mean_loss: float) -> float:
    """Return a mean loss as the metric that `Model.evaluate` reports."""
    metric_label = METRIC_LABEL_BY_LOSS.get(loss_name)
    is_halved = metric_label == "deviance" or loss_name == "squared_error"
    value = 2 * mean_loss if is_halved else mean_loss
    return math.sqrt(max(value, 0.0)) if metric_label == "RMSE" else value


def _describe_metrics(metrics: Metrics) -> str:
    entries = []
    for name, value in metrics.items():
        if name in SUMMARY_METRICS and math.isfinite(value):
            number = f"{value:.4f}" if name in ("r2", "auc", "accuracy") else _format_number(value)
            entries.append(f"{METRIC_LABELS[name]} {number}")
    return f"{', '.join(entries)}, on {_format_count(int(metrics['rows']), 'row')}"


def _describe_loss(fit: FitResult) -> str:
    """Return the loss's name, its parameters and its link."""
    # The stored epsilon is in the units of the standardized target.
    units = {"quantile": 1.0, "power": 1.0, "dispersion": 1.0, "epsilon": fit.objective_spec.target_transform.unit}
    parameters = fit.loss.get_parameters() if fit.loss is not None and fit.loss.is_built_in() else {}
    details = [f"{name} {parameters[name] * unit:.4g}" for name, unit in units.items() if name in parameters]
    if "dispersion" in fit.estimated_options:
        details[-1] += " (estimated)"
    if fit.link in LINK_DESCRIPTIONS:
        details.append(LINK_DESCRIPTIONS[fit.link])
    return ", ".join([fit.loss_name, *details])


def _describe_penalty(fit: FitResult) -> str:
    if fit.additive is not None:
        return f"a strength for each term, by REML: {fit.additive.edf.sum():,.1f} effective degrees of freedom"
    if not fit.alpha:
        return "none"
    name = {0.0: "L2", 1.0: "L1"}.get(fit.l1_ratio, f"elastic net, L1 ratio {fit.l1_ratio:g},")
    selection = "" if fit.path is None else ", chosen on held-out rows"
    if "alpha" in fit.estimated_options:
        selection = ", estimated by REML"
    return f"{name} with alpha {fit.alpha:.3g}{selection}"


def _describe_convergence(fit: FitResult) -> str:
    """Return the objective and its certificate, after the stop reason unless that is convergence."""
    qualifier = "about " if fit.state.is_objective_estimated else ""
    certificate = f"objective {qualifier}{fit.objective:.6g}"
    if fit.gap is not None:
        certificate += f", within {fit.gap:.1e} of the minimum by the {fit.certificate}"
    if fit.converged and fit.state.stop_code is StopReason.CONVERGED:
        return f"yes: {certificate}"
    # The stop reason is an attribute that programs read, so its keywords lack the backticks of `format_option`.
    stop_reason = BARE_KEYWORD.sub(r"`\g<0>`", fit.stop_reason)
    return f"{'yes' if fit.converged else 'not shown'}: {stop_reason}; {certificate}"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_number(value: float) -> str:
    """Return six significant digits, without an exponent for values in the millions or billions."""
    return f"{value:.0f}" if 1e5 <= value < 1e12 else f"{value:.6g}"
