"""The options that a network refuses, and the defaults that it derives from the data."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from schuss.data.blocks import BlockSource
from schuss.errors import OptionError, format_option
from schuss.options import Settings

LINEAR_OPTIONS = ("interactions", "linear_features", "monotonic", "unpenalized", "l1_ratio", "fit_intercept")
"""The options of the other families, which a network takes only at their defaults."""

NETWORK_OPTIONS = ("hidden_sizes", "activation", "bin_count", "dropout", "dtype")

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_ROWS = 100_000
MIN_VALIDATED_ROWS = 100
"""From fewer rows, none are held out."""

MAX_BIN_COUNT = 32
MIN_BIN_COUNT = 4
MAX_BINNED_INPUTS = 320
MIN_ROWS_PER_BIN = 50

HIDDEN_SIZES = 128, 128
WIDE_HIDDEN_SIZES = 256, 128
MIN_WIDE_INPUTS = 400
MAX_EMBEDDING_VALUES = 2**24
"""The default first layer is narrowed, down to 16 units, until its embeddings have at most this many values."""

MIN_BATCH_SIZE = 32
MAX_BATCH_SIZE = 512
MIN_STEPS_PER_EPOCH = 200

LEARNING_RATE = 2e-3
MAX_SHARD_RATE_FACTOR = 4.0
CLASSIFIER_DROPOUT = 0.1
"""A regression has none: its predictions would be biased, and could not approach a target with little noise."""

DECAY_EPOCHS = 20.0
MAX_WEIGHT_DECAY = 1.0

FULL_RATE_UPDATE_STEPS = 2000

MIN_PATIENCE = 2
MAX_PATIENCE = 30
PATIENCE_STEPS = 1000
MAX_EPOCHS = 200
UNVALIDATED_EPOCHS = 100
MIN_UNVALIDATED_STEPS = 500
MIN_IMPROVEMENT = 1e-3
WIDE_PATIENCE_STEPS = 400
WIDE_MIN_IMPROVEMENT = 0.02
"""On inputs such as images an epoch is costly and the loss falls fast, so training stops at an earlier plateau."""


class DataShape(NamedTuple):
    """The sizes from which the defaults follow."""

    row_count: int
    numeric_count: int
    sparse_count: int


def check_network_options(settings: Settings, family: str) -> None:
    """Raise `OptionError` for an option that a network lacks or, for another ``family``, that only a network has."""
    model = format_option("model", "mlp")
    if family != "mlp":
        for name in settings.explicit_options.intersection(NETWORK_OPTIONS):
            if not np.array_equal(getattr(settings, name), getattr(Settings, name)):
                raise OptionError(f"{format_option(name)} needs {model}, but the model is {family}.")
        return
    if settings.device != "cpu":
        raise OptionError(f"{model} trains on the CPU only, not on {format_option('device', settings.device)}.")
    for name in settings.explicit_options.intersection(LINEAR_OPTIONS):
        value = getattr(settings, name)
        if value is not None and not np.array_equal(value, getattr(Settings, name)):
            raise OptionError(f"{model} does not support {format_option(name, value)}. Leave the option out.")
    alpha = settings.alpha
    if isinstance(alpha, Collection) and not (isinstance(alpha, str) and alpha == "auto"):
        raise OptionError(f"{model} cannot search for {format_option('alpha')}. Give one number, not {alpha!r}.")


def is_automatic(settings: Settings) -> bool:
    """Return whether the optimizer is left to schuss. A named one runs as in the textbook, without regularization."""
    return (
        isinstance(settings.optimizer, str)
        and settings.optimizer == "auto"
        and settings.learning_rate != "backtracking"
    )


def resolve_validation(settings: Settings, source: BlockSource) -> Settings:
    """Return ``settings`` with the fraction of rows to hold out, unless the caller has decided how long to train."""
    row_count = sum(source.block_sizes)
    if not _has_default_validation(settings) or row_count < MIN_VALIDATED_ROWS:
        return settings
    return settings.replace(validation=min(VALIDATION_FRACTION, MAX_VALIDATION_ROWS / row_count))


def resolve_split_validation(settings: Settings) -> Settings:
    """Return ``settings`` with the default fraction of a network whose held-out rows follow ``time`` or ``groups``."""
    is_split = settings.time is not None or settings.groups is not None
    if is_split and settings.model == "mlp" and _has_default_validation(settings):
        return settings.replace(validation=VALIDATION_FRACTION)
    return settings


def _has_default_validation(settings: Settings) -> bool:
    has_fixed_length = settings.epochs is not None and not is_automatic(settings) and not settings.patience
    return not ("validation" in settings.explicit_options or has_fixed_length)


def choose_unvalidated_epochs(settings: Settings, steps_per_epoch: int) -> int:
    """Return the length of a run that cannot stop early. The automatic optimizer gets enough steps on few rows."""
    min_step_count = MIN_UNVALIDATED_STEPS if is_automatic(settings) else 0
    return max(UNVALIDATED_EPOCHS, math.ceil(min_step_count / steps_per_epoch))


def has_default_bins(settings: Settings) -> bool:
    """Return whether numbers are binned by default, which they are not if both layers and optimizer are given."""
    return bool(settings.standardize) and (is_automatic(settings) or isinstance(settings.hidden_sizes, str))


def choose_bin_count(shape: DataShape) -> int:
    """Return the bins for each number: none if there are too many numbers, as in an image, or too few rows."""
    bin_count = min(
        MAX_BIN_COUNT, MAX_BINNED_INPUTS // max(shape.numeric_count, 1), shape.row_count // MIN_ROWS_PER_BIN
    )
    return bin_count if bin_count >= MIN_BIN_COUNT else 0


def choose_hidden_sizes(shape: DataShape) -> tuple[int, ...]:
    width, *later_sizes = WIDE_HIDDEN_SIZES if shape.numeric_count >= MIN_WIDE_INPUTS else HIDDEN_SIZES
    while width > 16 and width * shape.sparse_count > MAX_EMBEDDING_VALUES:
        width //= 2
    return width, *later_sizes


def choose_batch_size(row_count: int) -> int:
    """Return a power of two that gives an epoch at least `MIN_STEPS_PER_EPOCH` steps, within limits."""
    size = min(max(row_count // MIN_STEPS_PER_EPOCH, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
    return 1 << (size.bit_length() - 1)


def choose_learning_rate(shard_count: int) -> float:
    """Return the rate, which is higher in local SGD: the mean over shards has the noise of a larger batch."""
    return float(f"{LEARNING_RATE * min(math.sqrt(shard_count), MAX_SHARD_RATE_FACTOR):.2g}")


def choose_weight_decay(steps_per_epoch: int) -> float:
    """Return the decay that shrinks an unused weight by ``e`` in `DECAY_EPOCHS` epochs at the default rate."""
    weight_decay = 1 / (LEARNING_RATE * steps_per_epoch * DECAY_EPOCHS)
    return float(f"{min(weight_decay, MAX_WEIGHT_DECAY):.2g}")


def choose_update_factor(step_count: float) -> float:
    """Return the factor on the rate of an update of ``step_count`` full batches."""
    return min(math.sqrt(step_count / FULL_RATE_UPDATE_STEPS), 1.0)


def choose_patience(numeric_count: int, steps_per_epoch: int) -> int:
    step_count = WIDE_PATIENCE_STEPS if numeric_count >= MIN_WIDE_INPUTS else PATIENCE_STEPS
    return max(MIN_PATIENCE, min(math.ceil(step_count / steps_per_epoch), MAX_PATIENCE))


def choose_min_improvement(numeric_count: int) -> float:
    return WIDE_MIN_IMPROVEMENT if numeric_count >= MIN_WIDE_INPUTS else MIN_IMPROVEMENT
