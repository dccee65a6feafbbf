"""A network's part of a model's summary, as text and as JSON-compatible values."""

from collections.abc import Iterator
from typing import Any

from schuss.errors import OptionError, format_option
from schuss.formulas.schedules import Constant, Schedule
from schuss.training.result import FitResult

ACTIVATION_LABELS = {"relu": "ReLU", "tanh": "tanh"}


class FamilyAttributeError(OptionError, AttributeError):
    """The model's family lacks an attribute. Being an `AttributeError`, it lets `hasattr` return False."""


def check_has_coefficients(fit: FitResult, name: str) -> None:
    """Raise `FamilyAttributeError` for the attribute ``name`` if ``fit`` is a network's."""
    if fit.network is not None:
        raise FamilyAttributeError(
            f"A model trained with {format_option('model', 'mlp')} has no {name}. Its weights and biases are in layers."
        )


def build_network_dict(fit: FitResult) -> dict[str, Any]:
    """Return the architecture and the resolved options of training."""
    network = fit.network
    assert network is not None
    architecture = network.architecture
    schedule = fit.config.schedule
    return {
        "dense_inputs": architecture.dense_count,
        "embeddings": architecture.embedding_count,
        "hidden_sizes": list(architecture.hidden_sizes),
        "activation": architecture.activation,
        "dtype": architecture.dtype,
        "parameters": architecture.parameter_count,
        "dropout": network.dropout,
        "weight_decay": network.weight_decay,
        "batch_size": fit.config.batch_size,
        "learning_rate": schedule.rate if isinstance(schedule, Schedule) else None,
        "averaged": fit.config.average_from >= 0,
    }


def describe_network(fit: FitResult) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each summary line about the network and its training."""
    network = fit.network
    assert network is not None
    architecture = network.architecture
    sizes = "-".join(map(str, architecture.layer_sizes))
    activation = ACTIVATION_LABELS[architecture.activation]
    yield "network", f"{sizes}, {activation}, {architecture.parameter_count:,} parameters in {architecture.dtype}"
    numeric_count = len(network.inputs.numeric_features)
    inputs = {
        "scaled numbers": numeric_count,
        "piecewise-linear bins": architecture.dense_count - numeric_count,
        "embeddings": architecture.embedding_count,
    }
    yield "inputs", ", ".join(f"{label} {count:,}" for label, count in inputs.items() if count)
    penalties = {"dropout": network.dropout, "weight decay": network.weight_decay, "L2 with alpha": fit.alpha}
    yield "penalty", ", ".join(f"{label} {value:.3g}" for label, value in penalties.items() if value) or "none"
    yield "solver", ", ".join(_describe_solver(fit))
    yield "stopped", fit.stop_reason


def _describe_solver(fit: FitResult) -> Iterator[str]:
    config = fit.config
    yield fit.solver
    yield f"{fit.epochs:,} epoch{'' if fit.epochs == 1 else 's'}"
    yield f"batch size {config.batch_size:,}" if config.batch_size else "full batch"
    if isinstance(config.schedule, Schedule):
        decay = "" if isinstance(config.schedule, Constant) else f" with {config.schedule.name} decay"
        yield f"learning rate {config.schedule.rate:g}{decay}"
    if config.average_from >= 0:
        yield "averaged weights"
    if fit.rounds:
        yield f"in {fit.rounds:,} rounds on a cluster"
