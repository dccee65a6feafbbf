"""The parameters of scikit-learn's MLP estimators, and their translation to options of `schuss.train`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields

import numpy as np

from schuss import options as constraints
from schuss.estimators.parameters import Options
from schuss.formulas.optimizers import SGD, Adam, Momentum, Nesterov, Optimizer
from schuss.formulas.schedules import PowerDecay
from schuss.network import defaults
from schuss.options import Constraint, check_value

RENAMED_OPTIONS = {"hidden_layer_sizes": "hidden_sizes", "learning_rate_init": "learning_rate", "max_iter": "epochs"}
UNCHANGED_OPTIONS = ("activation", "batch_size", "shuffle", "dropout", "weight_decay", "bin_count", "dtype")

SKLEARN_RATE = 1e-3
SKLEARN_PATIENCE = 10

CONSTRAINTS: dict[str, tuple[Constraint | None, tuple[object, ...]]] = {
    "hidden_layer_sizes": (constraints.LAYER_SIZES, ("auto",)),
    "solver": (Constraint("an Optimizer", lambda value: isinstance(value, Optimizer)), ("auto", *Optimizer.registry)),
    "alpha": (constraints.NON_NEGATIVE, ()),
    "batch_size": (constraints.POSITIVE_INTEGER, ("auto",)),
    "learning_rate": (None, ("constant", "invscaling")),
    "learning_rate_init": (constraints.POSITIVE, ("auto",)),
    "power_t": (constraints.NON_NEGATIVE, ()),
    "max_iter": (constraints.POSITIVE_INTEGER, (None,)),
    "tol": (constraints.NON_NEGATIVE, ("auto",)),
    "warm_start": (constraints.FLAG, ()),
    "momentum": (constraints.PROBABILITY, ()),
    "nesterovs_momentum": (constraints.FLAG, ()),
    "early_stopping": (constraints.FLAG, ("auto",)),
    "validation_fraction": (constraints.OPEN_UNIT_INTERVAL, ()),
    "beta_1": (constraints.PROBABILITY, ()),
    "beta_2": (constraints.PROBABILITY, ()),
    "epsilon": (constraints.POSITIVE, ()),
    "n_iter_no_change": (constraints.POSITIVE_INTEGER, ("auto",)),
}
"""Each parameter's constraint and choices, so that an error names the parameter and not the option."""


@dataclass(eq=False, repr=False)
class MLPParameters:
    """The parameters that both estimators have. `schuss.MLPRegressor` documents them."""

    hidden_layer_sizes: Sequence[int] | int | str = "auto"
    activation: str = "relu"
    _: KW_ONLY
    solver: str | Optimizer = "auto"
    alpha: float = 0.0
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float | str = "auto"
    power_t: float = 0.5
    max_iter: int | None = None
    shuffle: bool = True
    tol: float | str = "auto"
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool | str = "auto"
    validation_fraction: float = defaults.VALIDATION_FRACTION
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int | str = "auto"
    dropout: float | str = "auto"
    weight_decay: float | str = "auto"
    bin_count: int | str = "auto"
    dtype: str = "float32"


def translate_parameters(parameters: MLPParameters, options: Options, row_count: int) -> Options:
    """Return ``options``, which holds the parameters that are not at their defaults, as options of `schuss.train`."""
    for name, (constraint, choices) in CONSTRAINTS.items():
        check_value(name, getattr(parameters, name), constraint, choices)
    translated_names = {field.name for field in fields(MLPParameters)}.difference(UNCHANGED_OPTIONS)
    result = {name: value for name, value in options.items() if name not in translated_names}
    result |= {option: options[name] for name, option in RENAMED_OPTIONS.items() if name in options}
    result["progress"] = bool(parameters.verbose)
    result["optimizer"] = _build_optimizer(parameters)

    is_automatic_batch = isinstance(parameters.batch_size, str)
    batch_size = defaults.choose_batch_size(row_count) if is_automatic_batch else int(parameters.batch_size)
    rows_per_step = min(batch_size, row_count)
    if parameters.alpha:
        result |= {"alpha": parameters.alpha / rows_per_step, "batch_size": batch_size}
    if parameters.learning_rate == "invscaling":
        rate = result.get("learning_rate", SKLEARN_RATE) / rows_per_step**parameters.power_t
        result |= {"learning_rate": PowerDecay(rate, parameters.power_t), "batch_size": batch_size}
    return result | _build_stopping_options(parameters, result["optimizer"] == "auto", row_count)


def requires_early_stopping(parameters: MLPParameters) -> bool:
    """Return whether ``early_stopping`` is True, and not only "auto"."""
    return isinstance(parameters.early_stopping, bool | int | np.bool_) and bool(parameters.early_stopping)


def _build_optimizer(parameters: MLPParameters) -> Optimizer | str:
    """Return the option ``optimizer``. One of Adam's own parameters selects it, since it is scikit-learn's default."""
    adam = Adam(parameters.beta_1, parameters.beta_2, parameters.epsilon)
    if parameters.solver == "adam" or (parameters.solver == "auto" and adam != Adam()):
        return adam
    if parameters.solver != "sgd":
        return parameters.solver
    if not parameters.momentum:
        return SGD()
    return (Nesterov if parameters.nesterovs_momentum else Momentum)(parameters.momentum)


def _build_stopping_options(parameters: MLPParameters, is_automatic: bool, row_count: int) -> Options:
    has_patience = not isinstance(parameters.n_iter_no_change, str)
    has_fixed_length = not is_automatic and parameters.max_iter is not None and not has_patience
    stops_by_default = row_count >= defaults.MIN_VALIDATED_ROWS and not has_fixed_length
    if not (stops_by_default if parameters.early_stopping == "auto" else parameters.early_stopping):
        return {"validation": None}
    options: Options = {"validation": parameters.validation_fraction}
    if has_patience or has_fixed_length:
        options["patience"] = parameters.n_iter_no_change if has_patience else SKLEARN_PATIENCE
    if parameters.tol != "auto":
        options["tol"] = parameters.tol or None
    return options
