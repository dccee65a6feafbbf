"""Train and evaluate one or several model families on each fold of the data."""

import numbers
import warnings
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from schuss.additive.options import check_additive_options
from schuss.api import train
from schuss.cluster import connect_cluster
from schuss.errors import DataError, DataWarning, OptionError, format_option
from schuss.evaluation.result import CrossValidation, FoldResult
from schuss.inference.eligibility import resolve_inference_settings
from schuss.network.defaults import check_network_options
from schuss.options import OPEN_UNIT_INTERVAL, Constraint, Settings, check_option, check_value
from schuss.splitting.row_subset import RowSubset
from schuss.splitting.split import Split, open_split
from schuss.splitting.splitters import MAX_FOLD_COUNT

MAX_GATHERED_ROWS = 2**25
"""The limit on the length of `CrossValidation.row_folds`."""

FOLDS = Constraint(
    f"a whole number from 2 to {MAX_FOLD_COUNT:,}, a column's name, or a label for each row",
    lambda value: (
        2 <= int(value) <= MAX_FOLD_COUNT
        if isinstance(value, numbers.Integral)
        else isinstance(value, str) or (hasattr(value, "__len__") and not isinstance(next(iter(value), 0), tuple))
    ),
)


class Fold(NamedTuple):
    """The segments of a `Split` that one fold is trained and tested on."""

    label: object
    training_segments: list[int]
    test_segment: int


def cross_validate(
    data: Any, target: Any = None, folds: Any = 5, groups: Any = None, time: Any = None, **options: Any
) -> CrossValidation:
    """Estimate how well `schuss.train` does on new rows: train without each fold, and evaluate on it.

    The data is parsed once. Everything that is learned from it, including the columns' types, levels and means, is
    learned again from each fold's training rows. By default the folds are random, and stratified for classes.

    Parameters
    ----------
    data, target
        As for `schuss.train`.
    folds
        The number of folds. Or a column's name, or an array, with the label of each row's fold.
    groups
        A column's name or an array. Rows with the same value stay in one fold. The column is not a feature.
    time
        A column's name or an array, of dates or numbers. Each fold is a period, and trains on the earlier rows.
    **options
        As for `schuss.train`. ``model`` may be a list of families, which are compared on the same folds.
        ``threshold`` is as for `Model.evaluate`.

    Examples
    --------
    >>> import schuss
    >>> result = schuss.cross_validate([[x] for x in range(10)], [2 * x + 1 for x in range(10)], folds=2)
    >>> result.table["rows"], result.table["rmse"].round(6)
    (array([5, 5]), array([0., 0.]))
    """
    families = _parse_families(options.pop("model", Settings.model))
    threshold = options.pop("threshold", None)
    settings = Settings.parse({**options, "groups": groups, "time": time})
    _check_options(settings, folds)
    options_by_family = {family: _select_family_options(options, family, families) for family in families}
    for family_options in options_by_family.values():  # before any family has been trained
        _check_family_options(Settings.parse(family_options))
    with connect_cluster(settings) as settings, open_split(data, target, settings, folds) as split:
        segment_sizes = split.count_rows()
        fold_list = list(_generate_folds(split, is_temporal=time is not None))
        results = []
        for family_options in options_by_family.values():
            if settings.cluster is not None:
                family_options["cluster"] = settings.cluster.client
            for fold in fold_list:
                training_row_count = int(segment_sizes[fold.training_segments].sum())
                results.append(_run_fold(split, fold, training_row_count, family_options, threshold))
        row_folds = None
        if segment_sizes.sum() <= MAX_GATHERED_ROWS:
            fold_numbers = np.zeros(len(segment_sizes), np.int16)
            fold_numbers[[fold.test_segment for fold in fold_list]] = np.arange(1, len(fold_list) + 1)
            row_folds = fold_numbers[split.gather_segments()]
    return CrossValidation(results, row_folds, split.assignment.description, skipped_row_count=int(segment_sizes[0]))


def _parse_families(value: Any) -> list[str]:
    """Return the distinct families of the option ``model``, which is one family or a list."""
    families = list(value) if isinstance(value, list | tuple) and value else [value]
    for family in families:
        check_option("model", family)
    return list(dict.fromkeys(families))


def _check_options(settings: Settings, folds: object) -> None:
    """Raise `OptionError` for arguments that cross-validation cannot use."""
    check_value("folds", folds, FOLDS)
    if not isinstance(folds, numbers.Integral) and settings.time is not None:
        raise OptionError(f"With {format_option('time')}, {format_option('folds')} must be a number of periods.")
    if settings.checkpoint is not None:
        raise OptionError(f"Cross-validation takes no {format_option('checkpoint')}, since it trains several models.")
    if settings.validation is not None and not OPEN_UNIT_INTERVAL.accepts(settings.validation):
        raise OptionError(
            f"In cross-validation, {format_option('validation')} must be a number between 0 and 1: "
            "the fraction of each fold's training rows to hold out."
        )


def _select_family_options(options: Mapping[str, Any], family: str, families: Sequence[str]) -> dict[str, Any]:
    """Return the options of ``family``, without those that only other ``families`` in the comparison take."""
    selected = {"model": family}
    for name, value in options.items():
        owners = [each for each in families if name == "loss" or _accepts_option(each, name, value)]
        if family in owners or not owners:
            selected[name] = value
    return selected


def _accepts_option(family: str, name: str, value: object) -> bool:
    try:
        _check_family_options(Settings.parse({"model": family, name: value}))
    except OptionError:
        return False
    return True


def _check_family_options(settings: Settings) -> None:
    """Raise `OptionError` for an option that ``settings.model`` does not take."""
    check_network_options(settings, settings.model)
    check_additive_options(settings, settings.model)
    if settings.model == "mlp":
        resolve_inference_settings(settings)


def _generate_folds(split: Split, is_temporal: bool) -> Iterator[Fold]:
    """Yield a fold for each segment, except for the first period, which has no earlier rows."""
    labels = split.assignment.labels
    for segment, label in enumerate(labels, 1):
        last_segment = segment if is_temporal else len(labels)
        if training_segments := [other for other in range(1, last_segment + 1) if other != segment]:
            yield Fold(label, training_segments, segment)


def _run_fold(
    split: Split, fold: Fold, training_row_count: int, options: dict[str, Any], threshold: float | None
) -> FoldResult:
    """Train on the fold's training rows, and evaluate on its test rows."""
    start_time = perf_counter()
    try:
        training = split.select_rows(fold.training_segments)
        model = train(training.data, training.target, **options | _select_row_options(training, options))
        del training  # an array's rows are a copy
        test = split.select_rows([fold.test_segment])
        test_options = {name: test.options[name] for name in ("weight", "offset", "exposure")}
        # Unseen levels and missing values are expected in a test fold, and are part of what it measures.
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            metrics = model.evaluate(
                test.data, test.target, threshold=threshold, cluster=options.get("cluster"), **test_options
            )
    except DataError as error:
        raise DataError(f"In fold {fold.label!r}: {error}") from None
    return FoldResult(fold.label, model, training_row_count, metrics, perf_counter() - start_time)


def _select_row_options(training: RowSubset, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of the ``training`` rows that are set. Their time only orders a ``validation`` fraction."""
    unused_name = "time" if options.get("validation") is None else None
    return {name: value for name, value in training.options.items() if value is not None and name != unused_name}
