"""The single declaration of every option, with its default, its constraint and its help text.

The commands build their flags from this module, so it imports nothing heavy.
"""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from schuss.errors import OptionError, find_intended_name, format_option, format_suggestion


class Constraint(NamedTuple):
    """The values that an option accepts: their description for error messages, and a predicate."""

    description: str
    accepts: Callable[[Any], bool]


def _is_number(value: object) -> bool:
    """Return whether ``value`` is a finite real number other than a bool."""
    # The built-in types come first, since isinstance is ten times slower on an abstract base class.
    return isinstance(value, (float, int, numbers.Real)) and type(value) is not bool and math.isfinite(value)


def _is_integer(value: object) -> bool:
    """Return whether ``value`` is an integer other than a bool."""
    return isinstance(value, (int, numbers.Integral)) and type(value) is not bool


def parse_bytes(size: object) -> int | None:
    """Return the bytes in a size such as ``"500MB"``, ``"2 GiB"`` or ``10**9``, or None if it is not a size."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if match is None:
        return None
    unit: int = (1024 if match[3] else 1000) ** (" kmgt".index(match[2] or " "))
    return int(float(match[1]) * unit)


ANYTHING = Constraint("anything", lambda _: True)
FLAG = Constraint("True or False", lambda value: getattr(value, "shape", ()) == () and value in (True, False))
TEXT = Constraint("text", lambda value: isinstance(value, str))
NAMES = Constraint("a list", lambda value: hasattr(value, "__iter__") or _is_number(value))
PATH = Constraint("a path", lambda value: isinstance(value, str | os.PathLike))
FUNCTION = Constraint("a function", callable)
FINITE = Constraint("a finite number", _is_number)
POSITIVE = Constraint("a positive number", lambda value: _is_number(value) and value > 0)
NON_NEGATIVE = Constraint("a number of at least 0", lambda value: _is_number(value) and value >= 0)
UNIT_INTERVAL = Constraint("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1)
OPEN_UNIT_INTERVAL = Constraint("a number between 0 and 1", lambda value: _is_number(value) and 0 < value < 1)
POSITIVE_INTEGER = Constraint("a whole number of at least 1", lambda value: _is_integer(value) and value >= 1)
NON_NEGATIVE_INTEGER = Constraint("a whole number of at least 0", lambda value: _is_integer(value) and value >= 0)
POWER = Constraint("a number from 1 to 2", lambda value: _is_number(value) and 1 <= value <= 2)
SIZE = Constraint("a size of at least 1MB, such as '500MB'", lambda value: (parse_bytes(value) or 0) >= 10**6)
RATE = Constraint("a positive number, a schedule", lambda value: POSITIVE.accepts(value) or callable(value))
ALPHA = Constraint(
    "a number of at least 0, a list of them",
    lambda value: (
        NON_NEGATIVE.accepts(value)
        or (isinstance(value, Collection) and len(value) > 0 and all(map(NON_NEGATIVE.accepts, value)))
    ),
)
PROBABILITY = Constraint("a number from 0 to below 1", lambda value: _is_number(value) and 0 <= value < 1)
LAYER_SIZES = Constraint(
    "a list of whole numbers of at least 1",
    lambda value: (
        POSITIVE_INTEGER.accepts(value)
        or (isinstance(value, Collection) and len(value) > 0 and all(map(POSITIVE_INTEGER.accepts, value)))
    ),
)
OBJECT = Constraint("an object", lambda value: not isinstance(value, str | numbers.Number | None))
CLASS_WEIGHTS = Constraint("a mapping from class to weight", lambda value: isinstance(value, Mapping))
LEVELS = Constraint("a mapping from column to level", lambda value: isinstance(value, Mapping))
DIRECTIONS = Constraint(
    "a mapping from column to 'increasing' or 'decreasing'",
    lambda value: isinstance(value, Mapping) and all(each in ("increasing", "decreasing") for each in value.values()),
)

COVARIANCE_KINDS = ("classical", "HC0", "HC1", "HC2", "HC3", "clustered")


def check_value(name: str, value: object, constraint: Constraint | None, choices: tuple[object, ...] = ()) -> None:
    """Raise `OptionError` unless ``value`` is one of ``choices`` or satisfies ``constraint``."""
    if (value is None or isinstance(value, str)) and value in choices:
        return
    if constraint is not None and constraint.accepts(value):
        return
    descriptions = [constraint.description] if constraint else []
    expected = " or ".join([*descriptions, *map(repr, choices)])
    is_long_list = isinstance(value, str) and len(choices) > 2
    intended = find_intended_name(str(value), map(str, choices)) if is_long_list else None
    hint = "" if intended is None else f" Did you mean {intended!r}?"
    subject = format_option(name) if name.isidentifier() else name
    raise OptionError(f"{subject} must be {expected}, not {value!r}.{hint}")


def declare_option(default: Any, group: str, help: str, constraint: Constraint | None, *choices: object) -> Any:
    """Declare an option. It accepts its default, any of ``choices``, and the values that satisfy ``constraint``."""
    if isinstance(default, str | None) and default not in choices:
        choices = (default, *choices)
    return dataclasses.field(
        default=default, metadata={"group": group, "help": help, "constraint": constraint, "choices": choices}
    )


@dataclass(frozen=True, eq=False)
class Settings:
    """The options of a run, each checked alone. ``explicit_options`` names those that the caller set."""

    model: str = declare_option(
        "linear", "model", "linear, additive for curves and pairs, or mlp for a network.", None, "additive", "mlp"
    )
    interactions: Any = declare_option(
        "auto", "model", "Pairs of columns such as age:region, or none; an additive model finds its own.", NAMES, None
    )
    linear_features: Any = declare_option(None, "model", "Columns that stay linear in an additive model.", NAMES)
    monotonic: Mapping[str, str] | None = declare_option(
        None, "model", "Columns whose effect only rises or only falls, such as age=increasing.", DIRECTIONS
    )

    hidden_sizes: Any = declare_option("auto", "network", "Units in each hidden layer, such as 256,128.", LAYER_SIZES)
    activation: str = declare_option("relu", "network", "The hidden units' function: relu or tanh.", None, "tanh")
    bin_count: int | Literal["auto"] = declare_option(
        "auto", "network", "Piecewise-linear bins for each number, beside its scaled value.", NON_NEGATIVE_INTEGER
    )
    dropout: float | Literal["auto"] = declare_option(
        "auto", "network", "The probability of dropping a hidden unit in training.", PROBABILITY
    )
    dtype: str = declare_option("float32", "network", "The precision of training: float32 or float64.", None, "float64")

    loss: Any = declare_option("auto", "objective", "The loss to minimize; auto infers it from the target.", ANYTHING)
    alpha: Any = declare_option(
        "auto", "objective", "Penalty strength; cv, or a list to try, picks it on held-out rows.", ALPHA, "cv"
    )
    unpenalized: Any = declare_option(None, "objective", "Columns that alpha leaves alone.", NAMES)
    l1_ratio: float = declare_option(
        0.0, "objective", "The fraction of the penalty that is L1; the rest is L2.", UNIT_INTERVAL
    )
    fit_intercept: bool = declare_option(True, "objective", "Fit an unpenalized intercept.", FLAG)
    standardize: bool = declare_option(True, "objective", "Scale the columns to mean 0 and variance 1.", FLAG)
    epsilon: float | None = declare_option(
        None, "objective", "Width of the Huber and insensitive losses, in the target's units.", NON_NEGATIVE
    )
    quantile: float = declare_option(
        0.5, "objective", "The quantile that the quantile loss predicts.", OPEN_UNIT_INTERVAL
    )
    power: float = declare_option(1.5, "objective", "Variance power of the Tweedie loss.", POWER)
    dispersion: float | None = declare_option(
        None,
        "objective",
        "Of the negative binomial: variance = mean + dispersion * mean^2; by default estimated.",
        POSITIVE,
    )
    target_transform: Literal["log", "log1p"] | None = declare_option(
        None, "objective", "Fit the log or log1p of the target, and predict in its own units.", None, "log", "log1p"
    )
    weight: Any = declare_option(None, "objective", "Column of row weights.", ANYTHING)
    class_weight: Any = declare_option(
        None, "objective", "Weight of each class, or balanced.", CLASS_WEIGHTS, "balanced"
    )
    offset: Any = declare_option(None, "objective", "Column added to the score; new rows may give a number.", ANYTHING)
    exposure: Any = declare_option(None, "objective", "As offset, but positive, and its logarithm is added.", ANYTHING)

    covariance: str | None = declare_option(
        None, "inference", "Compute standard errors: classical, HC0 to HC3, or clustered.", None, *COVARIANCE_KINDS
    )
    groups: Any = declare_option(
        None, "inference", "Column that clusters the errors, or that folds keep together.", ANYTHING
    )
    weight_type: str = declare_option(
        "precision", "inference", "precision, or frequency if a weight counts repeated rows.", None, "frequency"
    )
    reference_levels: Mapping[Any, Any] | None = declare_option(
        None, "inference", "Reference levels, such as region=north; by default those of most weight.", LEVELS
    )

    optimizer: Any = declare_option("auto", "optimizer", "auto, or a first-order method such as sgd or adam.", ANYTHING)
    learning_rate: float | Literal["auto", "backtracking"] | Callable[[Any], Any] = declare_option(
        "auto", "optimizer", "Step size, or a schedule.", RATE, "backtracking"
    )
    warmup_steps: int = declare_option(
        0, "optimizer", "Raise the learning rate linearly over this many updates.", NON_NEGATIVE_INTEGER
    )
    max_gradient_norm: float | None = declare_option(
        None, "optimizer", "Clip each batch's gradient to this Euclidean norm.", POSITIVE
    )
    weight_decay: float | Literal["auto"] = declare_option(
        "auto", "optimizer", "With adamw or mlp, each update shrinks the weights by this times its rate.", NON_NEGATIVE
    )
    batch_size: int | Literal["auto", "all"] = declare_option(
        "auto", "optimizer", "Rows per update.", POSITIVE_INTEGER, "all"
    )
    initial: Any = declare_option(
        None, "optimizer", "Initial parameters: zeros, random, or a model.", OBJECT, "zeros", "random"
    )
    shuffle: bool = declare_option(True, "optimizer", "Visit the rows in a fresh random order each epoch.", FLAG)
    seed: int = declare_option(0, "optimizer", "Seed of every random choice.", NON_NEGATIVE_INTEGER)
    average: bool | int = declare_option(
        False, "optimizer", "Return the mean of the iterates, from this update on.", POSITIVE_INTEGER
    )

    epochs: int | None = declare_option(
        None, "stopping", "Maximum epochs: 1,000 for auto, otherwise 100.", POSITIVE_INTEGER
    )
    tol: float | Literal["auto"] | None = declare_option(
        "auto", "stopping", "Relative gap to the minimum at which to stop; at most 1e-4 for auto.", POSITIVE, None
    )
    gradient_tol: float | None = declare_option(
        None, "stopping", "Stop when the full gradient's norm is below it.", POSITIVE
    )
    validation: Any = declare_option(
        None, "stopping", "A fraction of the rows to hold out, or a second data set.", ANYTHING
    )
    patience: int | None = declare_option(
        None, "stopping", "Stop after this many epochs without a lower validation loss.", POSITIVE_INTEGER
    )
    monitor: str = declare_option(
        "running", "stopping", "full measures exact loss and gradient each epoch.", None, "full"
    )

    time: Any = declare_option(
        None, "splitting", "Column of dates or numbers; validation rows and folds follow the training rows.", ANYTHING
    )

    features: Any = declare_option(None, "columns", "Use only these columns.", NAMES)
    ignore: Any = declare_option(None, "columns", "Leave these columns out.", NAMES)
    categorical: Any = declare_option(None, "columns", "Read these columns as categories.", NAMES)
    text: Any = declare_option(None, "columns", "Read these columns as free text.", NAMES)
    numeric: Any = declare_option(None, "columns", "Read these columns as numbers.", NAMES)
    dates: Any = declare_option(None, "columns", "Read these columns as dates.", NAMES)
    case_sensitive: bool | None = declare_option(
        None, "columns", "Whether levels that differ only by letter case are distinct; by default inferred.", FLAG
    )

    keep_default_missing: bool | None = declare_option(
        None, "file", "Whether NA, null and the like are missing values; by default inferred.", FLAG
    )
    missing: Any = declare_option(None, "file", "Additional values to read as missing, such as -200.", NAMES)
    separator: str | None = declare_option(None, "file", "The character between fields.", TEXT)
    decimal: str | None = declare_option(None, "file", "The decimal mark.", None, ".", ",")
    header: bool | None = declare_option(None, "file", "Whether the file has a row of column names.", FLAG)
    column_names: Any = declare_option(None, "file", "Names for the columns of a file without a header.", NAMES)
    skip_rows: int | None = declare_option(
        None, "file", "Lines to skip at the start of the file.", NON_NEGATIVE_INTEGER
    )
    date_format: str | None = declare_option(None, "file", "The format of dates, such as %d/%m/%Y.", TEXT)
    encoding: str = declare_option("utf-8", "file", "The file's text encoding.", TEXT)
    quoting: bool | None = declare_option(
        None, "file", "Whether double quotes enclose fields, or are plain text.", FLAG
    )
    sheet: str | None = declare_option(None, "file", "The sheet of a workbook to read.", TEXT)
    format: str | None = declare_option(
        None, "file", "The file format; by default inferred from the content.", None, "csv", "jsonl", "libsvm"
    )

    memory: int | str | None = declare_option(
        None, "resources", "A budget such as 500MB; larger data streams from disk.", SIZE
    )
    threads: int | None = declare_option(None, "resources", "Threads to use; by default all cores.", POSITIVE_INTEGER)
    device: str = declare_option("cpu", "resources", "cpu, or cuda for an NVIDIA GPU.", None, "cuda")
    cluster: Any = declare_option(
        None, "resources", "A Dask scheduler's address, or a count of local workers.", ANYTHING
    )
    checkpoint: str | os.PathLike[str] | None = declare_option(
        None, "resources", "Save progress here; the same call resumes from it.", PATH
    )
    callback: Any = declare_option(
        None, "resources", "Called after each epoch; stops the run by returning True.", FUNCTION
    )
    progress: bool | None = declare_option(None, "resources", "Show a progress bar; by default on a terminal.", FLAG)

    explicit_options: frozenset[str] = frozenset()
    # The format version whose column inference and defaults apply. Only a resumed checkpoint lowers it.
    defaults_version: int = 2

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Return the settings that ``options`` describe, or raise `OptionError` for the first invalid one."""
        for name, value in options.items():
            check_option(name, value)
        return cls(**options, explicit_options=frozenset(options))

    def replace(self, **options: Any) -> Self:
        """Return a copy with some options changed, checking each."""
        return dataclasses.replace(
            self, **options, explicit_options=self.explicit_options | self.parse(options).explicit_options
        )


OPTIONS = {field.name: field for field in dataclasses.fields(Settings) if field.metadata}

ROW_OPTIONS = ("weight", "offset", "exposure", "groups")
"""The options that only select data for each row."""


def check_option(name: str, value: object) -> None:
    """Raise `OptionError` unless ``name`` is an option and accepts ``value``."""
    if name not in OPTIONS:
        raise OptionError(f"Unknown option {name!r}. {format_suggestion(name, OPTIONS)}")
    field = OPTIONS[name]
    if not (value is field.default or (name == "average" and FLAG.accepts(value))):
        check_value(name, value, field.metadata["constraint"], field.metadata["choices"])


def get_option_names(*groups: str) -> list[str]:
    """Return the names of the options in some groups, such as ``"file"``."""
    return [name for name, field in OPTIONS.items() if field.metadata["group"] in groups]
