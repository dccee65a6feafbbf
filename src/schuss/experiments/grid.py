"""Expand the options that are given as lists into the runs of a comparison, and label each run."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from schuss.errors import OptionError, format_option
from schuss.experiments.options import GRID_OPTIONS
from schuss.formulas.formula import Formula
from schuss.formulas.optimizers import GD, AdamW
from schuss.formulas.schedules import Schedule
from schuss.network.defaults import is_automatic
from schuss.options import Settings, check_option, get_option_names
from schuss.solvers.config import SolverConfig, parse_optimizer

MAX_RUNS = 1000

OPTIMIZER_OPTIONS = ("optimizer", "batch_size", "learning_rate")
"""The options that the table shows even if they are not lists."""

FIRST_ORDER_OPTIONS = (*OPTIMIZER_OPTIONS, "average", "warmup_steps", "max_gradient_norm", "weight_decay")
"""The options that do not apply to the automatic solver."""

IMPLIED_OPTIONS = {"gd": ("batch_size",), "auto": ("batch_size", "learning_rate")}
"""The options that an optimizer determines, which its runs' labels omit."""

ABBREVIATIONS = {"hidden_sizes": "hidden", "weight_decay": "decay", "batch_size": "batch", "learning_rate": "rate"}


class GridPoint(NamedTuple):
    """One run: its options as the table displays them, and its checked settings."""

    display_options: dict[str, Any]
    settings: Settings


def expand_grid(options: Mapping[str, Any], default_optimizers: list[str]) -> list[GridPoint]:
    """Return the distinct combinations of the options that are lists, or else of the ``default_optimizers``."""
    options = {**options, "monitor": "full"}
    is_network = isinstance(options.get("model"), str) and options["model"] == "mlp"
    choices = {
        name: _parse_choices(name, value) for name, value in options.items() if _is_choice_list(name, value, is_network)
    }
    if "optimizer" not in options:
        choices = {"optimizer": ["sgd"] if choices else default_optimizers, **choices}
    run_count = math.prod(map(len, choices.values()))
    if run_count > MAX_RUNS:
        raise OptionError(f"These lists make {run_count:,} runs, and a comparison holds at most {MAX_RUNS:,}.")
    allows_gd = "optimizer" not in options or any(map(_is_gd, choices.get("optimizer", ())))
    points: dict[str, GridPoint] = {}
    for values in itertools.product(*choices.values()):
        combination = options | dict(zip(choices, values, strict=True))
        settings = Settings.parse(_normalize_combination(combination, choices, allows_gd))
        if settings.model != "mlp" or not is_automatic(settings):
            SolverConfig.from_settings(settings, None)  # raises for incompatible options, before any data is read
        display_options = {
            name: _get_display_value(name, getattr(settings, name), choices.get(name, ()))
            for name in (*OPTIMIZER_OPTIONS, *choices)
        }
        points.setdefault(repr(display_options), GridPoint(display_options, settings))
    return list(points.values())


def list_varied_options(run_options: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the display options in which the runs differ, other than where the optimizer determined them."""
    return [
        name
        for name in run_options[0]
        if len({repr(options[name]) for options in run_options if not _is_implied(name, options)}) > 1
    ]


def make_run_labels(run_options: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a label for each run's display options, from its optimizer and the options in which the runs differ."""
    varied_names = [name for name in list_varied_options(run_options) if name != "optimizer"]
    labels = []
    for options in run_options:
        parts = [options["optimizer"]] if "optimizer" in options else []
        parts += [
            f"{ABBREVIATIONS.get(name, name)} {options[name]}"
            for name in varied_names
            if not _is_implied(name, options)
        ]
        labels.append(", ".join(parts) or "all runs")
    return labels


def _is_implied(name: str, options: Mapping[str, Any]) -> bool:
    """Return whether the optimizer determined the option ``name``, or the model has no use for it."""
    if options.get("model") == "linear" and name in get_option_names("network"):
        return True
    return name in IMPLIED_OPTIONS.get(options.get("optimizer", ""), ()) and options[name] in ("auto", "all")


def format_formula(formula: Formula) -> str:
    """Return an optimizer, schedule or loss in the command line's syntax for schedules, such as ``inverse:0.1``."""
    fields: Mapping[str, dataclasses.Field[object]] = getattr(formula, "__dataclass_fields__", {})
    defaults = {name: field.default for name, field in fields.items()}
    parameters = [
        f"{value:.10g}" if name == "rate" else f"{name}={value:.10g}"
        for name, value in formula.get_parameters().items()
        if isinstance(formula, Schedule) or value != defaults.get(name)
    ]
    return f"{formula.name}:{','.join(parameters)}" if parameters else formula.name


def _is_choice_list(name: str, value: object, is_network: bool) -> bool:
    if name not in GRID_OPTIONS or not isinstance(value, list | tuple | range | np.ndarray):
        return False
    if name == "hidden_sizes":  # a list of numbers is one network
        return not all(np.ndim(item) == 0 and not isinstance(item, str) for item in value)
    if name == "initial":  # a tuple is (coef, intercept), and a list of (weights, biases) is one network
        return isinstance(value, list) and not (is_network and all(map(_is_layer, value)))
    return True


def _is_layer(value: object) -> bool:
    """Return whether ``value`` is a pair of weights and biases, and not a list of two such pairs."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    biases = value[1]
    return not isinstance(biases, tuple | list) or all(map(np.isscalar, biases))


def _parse_choices(name: str, values: Iterable[object]) -> list[Any]:
    """Return the checked values of the option ``name``, with NumPy scalars converted."""
    choices = [value.item() if isinstance(value, np.generic) else value for value in values]
    if not choices:
        raise OptionError(f"{format_option(name)} is an empty list, so there is nothing to run.")
    for value in choices:
        check_option(name, value)
    return choices


def _is_gd(optimizer: Any) -> bool:
    return isinstance(parse_optimizer(optimizer), GD)


def _is_adamw(optimizer: Any) -> bool:
    return isinstance(parse_optimizer(optimizer), AdamW)


def _normalize_combination(
    options: dict[str, Any], choices: Mapping[str, list[Any]], allows_gd: bool
) -> dict[str, Any]:
    """Remove or fix the options that do not apply to a run, so that equivalent combinations become equal."""
    optimizer = parse_optimizer(options["optimizer"])
    is_network = options.get("model") == "mlp"
    unused_names: list[str] = []
    if not is_network:
        options = {"initial": "zeros"} | options
        if "mlp" in choices.get("model", ()):
            unused_names += get_option_names("network")
        other_runs_decay = "mlp" in choices.get("model", ()) or any(map(_is_adamw, choices.get("optimizer", ())))
        if other_runs_decay and not isinstance(optimizer, AdamW):
            unused_names.append("weight_decay")
    # A network's automatic optimizer accepts a rate and a batch size, but those given beside others are not for it.
    if optimizer is None and (not is_network or "optimizer" in choices):
        unused_names += FIRST_ORDER_OPTIONS
    options = {name: value for name, value in options.items() if name not in unused_names}
    if optimizer is None:
        return options
    if allows_gd and options.get("learning_rate") == "backtracking":
        options = options | {"optimizer": "gd"}
    return options | {"batch_size": "all"} if _is_gd(options["optimizer"]) else options


def _get_display_value(option: str, value: object, choices: Sequence[object]) -> object:
    """Return a number, a string or None unchanged, and a name that is unique among ``choices`` for anything else."""
    if isinstance(value, str | int | float | np.number | None):
        return value
    if option == "hidden_sizes":
        sizes = np.ravel(value).tolist()  # type: ignore[call-overload]
        return sizes[0] if len(sizes) == 1 else "-".join(map(str, sizes))
    if isinstance(value, Formula):
        return format_formula(value)
    if isinstance(value, Mapping):
        return ",".join(f"{label}={weight}" for label, weight in value.items())
    name = _get_object_name(value)
    same_name_ids = [id(choice) for choice in choices if _get_object_name(choice) == name]
    return name if len(same_name_ids) < 2 else f"{name} #{same_name_ids.index(id(value)) + 1}"


def _get_object_name(value: object) -> str:
    return "given" if isinstance(value, tuple | list) else str(getattr(value, "__name__", type(value).__name__))
