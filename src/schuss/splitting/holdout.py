"""Turn a ``validation`` fraction into a separate validation set, if it must follow the ``time`` or the ``groups``."""

import dataclasses
import numbers
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from schuss.errors import OptionError, format_option
from schuss.features.matrices import InputData
from schuss.features.targets import VectorArgument
from schuss.options import OPEN_UNIT_INTERVAL, Settings, check_value

type TrainingArguments = tuple[InputData, VectorArgument, Settings]


def open_holdout(
    data: InputData, target: VectorArgument, settings: Settings
) -> AbstractContextManager[TrainingArguments]:
    """Provide the training rows, and settings whose ``validation`` is a `RowSubset`; or else the arguments."""
    if settings.time is None and settings.groups is None:
        return nullcontext((data, target, settings))
    if isinstance(settings.validation, numbers.Real):
        return _open_holdout(data, target, settings)
    if settings.time is not None:
        raise OptionError(
            f"{format_option('time')} needs the fraction of the latest rows to hold out, "
            f"such as {format_option('validation', 0.2)}."
        )
    return nullcontext((data, target, settings))


@contextmanager
def _open_holdout(data: InputData, target: VectorArgument, settings: Settings) -> Iterator[TrainingArguments]:
    from schuss.splitting.split import open_split  # imports Arrow

    check_value("validation", settings.validation, OPEN_UNIT_INTERVAL)
    with open_split(data, target, settings, folds=None) as split:
        training = split.select_rows([1])
        validation = split.select_rows([2])
        yield training.data, training.target, dataclasses.replace(settings, **training.options, validation=validation)
