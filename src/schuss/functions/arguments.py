"""Check the arguments that define a user's problem, and split its rows for validation."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from schuss.backends.cpu.function_operator import Batch, FunctionOperator
from schuss.data.blocks import Array
from schuss.data.parameter_tree import ParameterTree
from schuss.errors import DataError, OptionError, format_option, format_suggestion
from schuss.formulas.shuffling import hash_row_indices
from schuss.options import OPEN_UNIT_INTERVAL, Settings, check_value

OPTIONS = (
    "optimizer",
    "learning_rate",
    "warmup_steps",
    "max_gradient_norm",
    "weight_decay",
    "batch_size",
    "epochs",
    "gradient_tol",
    "validation",
    "patience",
    "shuffle",
    "seed",
    "average",
    "monitor",
    "callback",
    "progress",
)
"""The options of `schuss.train` that `schuss.minimize` accepts."""


def check_option_names(options: Mapping[str, object], supported: Sequence[str], function_name: str) -> None:
    """Raise `OptionError` for an option that is not ``supported`` on a user's function."""
    for name in options:
        if name not in supported:
            hint = f"Without a certificate, use {format_option('gradient_tol')}." if name == "tol" else None
            raise OptionError(f"{function_name} has no option {name!r}. {hint or format_suggestion(name, supported)}")


def build_operator(gradient: Any, theta0: Any, data: Any, loss: Any) -> tuple[FunctionOperator, Array]:
    """Return the operator for the arguments of `schuss.minimize`, and ``theta0`` with shape (1, size)."""
    if not callable(gradient) or not (loss is None or callable(loss)):
        raise OptionError("gradient and loss must be functions of (theta, *batch).")
    tree = ParameterTree(theta0)
    initial_params = tree.flatten(theta0, "theta0")
    if not np.isfinite(initial_params).all():
        raise DataError("theta0 must hold finite numbers, not NaN or infinity.")
    if not tree.size:
        raise DataError("theta0 must hold at least one number.")
    return FunctionOperator(gradient, loss, tree, _parse_arrays(data, "data")), initial_params


def split_validation(
    operator: FunctionOperator, settings: Settings
) -> tuple[FunctionOperator, FunctionOperator | None]:
    """Return the operators of the training rows and of the validation rows. A fraction selects as in `schuss.train`."""
    validation = settings.validation
    option = format_option("validation")
    if validation is None:
        if settings.patience:
            raise OptionError(
                f"{format_option('patience')} needs {option}: a fraction of the rows to hold out, or more arrays."
            )
        return operator, None
    if operator.loss_function is None or not operator.data:
        raise OptionError(f"{option} needs the loss function, as {format_option('loss')}, and {format_option('data')}.")
    if not isinstance(validation, numbers.Real | str):
        arrays = _parse_arrays(validation, "validation")
        shapes, expected_shapes = ([array.shape[1:] for array in batch] for batch in (arrays, operator.data))
        if len(shapes) != len(expected_shapes):
            raise DataError(
                f"{option} must hold arrays like those in data. Its rows have shapes {shapes}, not {expected_shapes}."
            )
        return operator, operator.with_data(arrays)
    check_value("validation", validation, OPEN_UNIT_INTERVAL)
    is_held_out = hash_row_indices(np.arange(operator.row_count, dtype=float), settings.seed) < float(validation)
    if is_held_out.all() or not is_held_out.any():
        raise DataError(
            f"{format_option('validation', validation)} holds out {is_held_out.sum()} of {operator.row_count} rows. "
            "Training and validation each need at least one."
        )
    training_rows, validation_rows = (operator.take_rows(np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out))
    return operator.with_data(training_rows), operator.with_data(validation_rows)


def _parse_arrays(data: Any, name: str) -> Batch:
    """Return one array or a tuple of them as a list of arrays with the same number of rows."""
    if not isinstance(data, tuple | list):
        data = () if data is None else (data,)
    arrays = [array.tocsr() if hasattr(array, "tocsr") else np.atleast_1d(array) for array in data]
    lengths = [array.shape[0] for array in arrays]
    if len(set(lengths)) > 1 or 0 in lengths:
        raise DataError(
            f"The arrays in {name} must have the same number of rows, and at least one; they have {lengths}."
        )
    return arrays
