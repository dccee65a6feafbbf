"""The options of each experiment. The commands build their flags from these, so this module imports nothing heavy."""

import os
from collections.abc import Mapping, Sequence

from schuss.errors import OptionError, format_option
from schuss.options import OPTIONS, ROW_OPTIONS, get_option_names

_NETWORK_OPTIONS = [name for name in get_option_names("network") if name != "dropout"]
_PROBLEM_OPTIONS = ["model", *_NETWORK_OPTIONS, *get_option_names("objective", "columns", "file"), "memory"]

_UNSUPPORTED_OPTIONS = ["time", "checkpoint", "callback", *get_option_names("inference")]

COMPARE_OPTIONS = [name for name in OPTIONS if name not in _UNSUPPORTED_OPTIONS]
TRACE_OPTIONS = [*(name for name in get_option_names("optimizer") if name != "average"), "epochs", *_PROBLEM_OPTIONS]
VARIANCE_OPTIONS = ["initial", "seed", *_PROBLEM_OPTIONS]

TRACE_DEFAULTS = {"optimizer": "sgd", "batch_size": 1, "shuffle": False, "standardize": False, "alpha": 0, "epochs": 1}

GRID_OPTIONS = [
    name
    for name in ("model", *get_option_names("network", "optimizer", "objective", "stopping"))
    if name not in (*ROW_OPTIONS, "validation", "monitor")
]
"""The options for which a comparison accepts a list of values."""

Y_LABELS = {
    "loss": "loss",
    "excess": "relative excess over the minimum",
    "distance": "distance from the optimum",
    "gradient_norm": "norm of the full gradient",
    "validation_loss": "validation loss",
    "validation_accuracy": "validation accuracy",
    "tail_loss": "mean loss of the last epochs",
    "path": "path over the contours of the loss",
}
"""The label of each quantity that a comparison can plot."""

X_COLUMNS = {"epochs": "epoch", "updates": "step", "rows_read": "rows_read", "seconds": "seconds"}
"""The history column of each quantity that a comparison can plot against."""

IMAGE_FORMATS = ("png", "svg")
OUTPUT_FORMATS = (*IMAGE_FORMATS, "csv", "html")


def check_supported_options(options: Mapping[str, object], supported: Sequence[str], function_name: str) -> None:
    """Raise `OptionError` for an option of `schuss.train` that an experiment does not support."""
    for name in options:
        if name in OPTIONS and name not in supported:
            raise OptionError(f"{function_name} does not support the option {format_option(name)}.")


def infer_output_format(path: str | os.PathLike[str], formats: Sequence[str] = OUTPUT_FORMATS) -> str:
    """Return the extension of ``path``, or raise `OptionError` if it is not one of ``formats``."""
    extension = os.path.splitext(path)[1].lower()
    if extension[1:] not in formats:
        raise OptionError(f"The output format {extension!r} of {path} is not supported. Use .{' or .'.join(formats)}.")
    return extension[1:]
