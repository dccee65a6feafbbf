"""The target and the vectors that accompany it: class labels, weights, offsets and exposures."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, NotRequired, Self, TypedDict

import numpy as np

from schuss.data.blocks import Array
from schuss.data.device import as_cupy, is_on_device, to_host
from schuss.data.limits import MAX_CLASSES
from schuss.errors import DataError, format_option, format_suggestion
from schuss.io.locations import RowLocator
from schuss.schema import check_field

Task = Literal["auto", "classification", "regression"]

VectorArgument = Any
"""A target, weight, offset or exposure as the user gives it: a column name, a scalar, an array-like, or None."""

ROW_OPTIONS = ("weight", "offset", "exposure")

MAX_AMBIGUOUS_CLASS_COUNT = 20
"""A target with at most this many distinct integers might be meant as classes."""

LABEL_SAMPLE_SIZE = 1024


def format_row_number(row_index: int) -> str:
    """Return the location of a row of an array, as a `RowLocator`."""
    return f"row {row_index}"


def get_target_name(target: VectorArgument) -> str:
    """Return the name of a target that is a named series, and otherwise ``"target"``."""
    name = getattr(target, "name", None)
    return name if name and isinstance(name, str) else "target"


def as_vector(values: VectorArgument, name: str, row_count: int, *, keep_on_device: bool = False) -> Array:
    """Return ``values``, a scalar or of shape (row_count,) or (row_count, 1), with the shape (row_count,)."""
    try:
        vector: Array = as_cupy(values) if keep_on_device and is_on_device(values) else np.asarray(to_host(values))
    except ValueError:
        raise DataError(f"The {name} must hold one value for each row.") from None
    if vector.shape == (row_count,):
        return vector
    if vector.ndim == 0 and (row_count == 1 or name != "target"):
        return np.full(row_count, vector)
    if vector.ndim == 0 or vector.size != len(vector):
        raise DataError(f"The {name} must hold one value for each row, but its shape is {vector.shape}.")
    if len(vector) != row_count:
        raise DataError(f"The data has {row_count:,} rows, but the {name} has {len(vector):,} values.")
    return vector.reshape(row_count)


def as_finite_floats(vector: Array, name: str, locate_row: RowLocator = format_row_number) -> Array:
    """Return ``vector`` as float64, copied only if necessary. Raise `DataError` for NaN or infinity."""
    try:
        if vector.dtype.kind in "cmM":
            raise TypeError(f"it holds {vector.dtype}")
        numbers = vector.astype(np.float64, order="C", copy=False)
    except (TypeError, ValueError) as error:
        raise DataError(f"The {name} must be numbers ({error}).") from None
    _check_rows(np.isfinite(numbers), numbers, f"The {name} must be finite, not NaN or infinity", locate_row)
    return numbers


def as_weights(values: VectorArgument, row_count: int, locate_row: RowLocator = format_row_number) -> Array:
    """Return a finite, non-negative float64 weight for each row."""
    weights = as_finite_floats(as_vector(values, "weight", row_count), "weight", locate_row)
    _check_rows(weights >= 0, weights, "The weight cannot be negative", locate_row)
    return weights


def compute_total_offset(
    offset: VectorArgument, exposure: VectorArgument, row_count: int, locate_row: RowLocator = format_row_number
) -> Array | None:
    """Return ``offset + log(exposure)``, or None if there is neither."""
    offsets = None if offset is None else as_finite_floats(as_vector(offset, "offset", row_count), "offset", locate_row)
    if exposure is None:
        return offsets
    exposures = as_finite_floats(as_vector(exposure, "exposure", row_count), "exposure", locate_row)
    _check_rows(exposures > 0, exposures, "The exposure must be positive", locate_row)
    log_exposures: Array = np.log(exposures)
    return log_exposures if offsets is None else offsets + log_exposures


def _check_rows(is_valid: Array, values: Array, requirement: str, locate_row: RowLocator) -> None:
    """Raise `DataError` with the first of ``values`` for which ``is_valid`` is false."""
    if np.count_nonzero(is_valid) < len(is_valid):
        row_index = int(is_valid.argmin())
        raise DataError(f"{requirement}, but it is {values[row_index]:g} in {locate_row(row_index)}.")


class OutcomeRecord(TypedDict):
    """The saved form of `Outcome`. ``dtype`` is that of the ``classes``, or ``"U"`` or ``"S"`` for strings."""

    name: str
    weight: str | bool | None
    offset: str | bool | None
    exposure: str | bool | None
    classes: NotRequired[list[str | bool | int | float]]
    dtype: NotRequired[str]


@dataclass(frozen=True, eq=False, repr=False)
class Outcome:
    """The target's name and sorted classes, and the origin of the weight, offset and exposure in training.

    Each of those three is a column name, True if it was an array, or None if training had none.
    """

    name: str
    classes: Array | None
    weight: str | bool | None = None
    offset: str | bool | None = None
    exposure: str | bool | None = None

    def encode_target(self, labels: Array, locate_row: RowLocator = format_row_number) -> Array:
        """Return ``labels`` as float64 values, or as float64 class indices."""
        if self.classes is None:
            return as_finite_floats(labels, "target", locate_row)
        class_indices, is_class = _find_class_indices(self.classes, labels)
        if np.count_nonzero(is_class) < len(is_class):
            row_index = int(is_class.argmin())
            self.raise_unknown_class(labels[row_index : row_index + 1].tolist()[0], locate_row(row_index))
        if labels.dtype == float and self.classes.tolist() == list(range(len(self.classes))):
            return labels.astype(np.float64, order="C", copy=False)
        return class_indices.astype(np.float64)

    def raise_unknown_class(self, label: object, location: str) -> NoReturn:
        hint = format_suggestion(label, [] if self.classes is None else self.classes.tolist())
        raise DataError(f"The target is {label!r} in {location}, which is not one of the model's classes. {hint}")

    def check_offsets(self, offset: VectorArgument, exposure: VectorArgument) -> None:
        """Raise `DataError` if new rows lack an offset or exposure that training had."""
        if self.offset and offset is None:
            raise DataError(
                "The model was trained with an offset, so new rows need one. "
                f"Pass {format_option('offset', 0.0)} for none."
            )
        if self.exposure and exposure is None:
            raise DataError(
                "The model was trained with an exposure, so new rows need one. "
                f"Pass {format_option('exposure', 1.0)} for a rate."
            )

    def to_dict(self) -> OutcomeRecord:
        record = OutcomeRecord(name=self.name, weight=self.weight, offset=self.offset, exposure=self.exposure)
        if self.classes is not None:
            dtype = self.classes.dtype
            labels = self.classes.tolist() if dtype.kind in "biufO" else self.classes.astype(str).tolist()
            record["classes"] = [label if isinstance(label, str | int | float) else str(label) for label in labels]
            record["dtype"] = dtype.kind if dtype.kind in "US" else dtype.name
        return record

    @classmethod
    def from_dict(cls, record: OutcomeRecord, path: str) -> Self:
        """Invert `to_dict`. ``path`` locates the record in error messages."""
        classes = None
        if "classes" in record:
            dtype = record.get("dtype")
            is_supported = dtype is not None and (dtype in ("U", "S") or np.dtype(dtype).kind in "biufOmM")
            check_field(f"{path}.dtype", dtype, is_supported, "a NumPy dtype of numbers, strings or times")
            classes = np.array(record["classes"], dtype)
            is_valid = 2 <= len(set(classes.tolist())) == len(classes) <= MAX_CLASSES
            check_field(f"{path}.classes", record["classes"], is_valid, f"2 to {MAX_CLASSES:,} distinct labels")
        return cls(record["name"], classes, record["weight"], record["offset"], record["exposure"])


def _find_class_indices(classes: Array, labels: Array) -> tuple[Array, Array]:
    """Return each label's index among the sorted ``classes``, and a mask of the labels that are among them."""
    are_numeric = classes.dtype.kind in "biuf" and labels.dtype.kind in "biuf"
    if not are_numeric and not (classes.dtype.kind == labels.dtype.kind != "O"):
        index_by_label = {label: index for index, label in enumerate(classes.tolist())}
        indices = np.fromiter((index_by_label.get(label, -1) for label in labels.tolist()), np.intp, len(labels))
        return indices, indices >= 0
    if len(classes) == 2:
        is_positive = labels == classes[1]
        return is_positive, is_positive | (labels == classes[0])
    classes = np.asarray(classes, like=labels)
    indices = classes[:-1].searchsorted(labels)
    return indices, classes[indices] == labels


class ClassDecision(NamedTuple):
    """The sorted classes, or None for regression, and notes for the summary."""

    classes: Array | None
    notes: list[str]


def infer_classes(name: str, labels: Array, task: Task, locate_row: RowLocator = format_row_number) -> ClassDecision:
    """Apply `choose_classes` to an array of labels."""
    return choose_classes(name, find_candidate_classes(labels, task, locate_row), len(labels), task)


def find_candidate_classes(labels: Array, task: Task, locate_row: RowLocator = format_row_number) -> Array:
    """Return as many of the distinct ``labels`` as `choose_classes` needs."""
    if task == "regression":
        return np.empty(0)
    if labels.dtype.kind == "O":
        unboxed = np.array(labels.tolist())
        labels = unboxed if unboxed.dtype.kind in "biuf" and unboxed.ndim == 1 else labels
    if labels.dtype.kind in "fcmM":
        as_finite_floats(labels, "target", locate_row)
    max_count = MAX_AMBIGUOUS_CLASS_COUNT if task == "auto" and labels.dtype.kind in "iuf" else MAX_CLASSES
    return find_distinct_labels(labels, max_count)


def find_distinct_labels(labels: Array, max_count: int = MAX_CLASSES) -> Array:
    """Return the sorted distinct ``labels``, or a subset of more than ``max_count``.

    Only samples are sorted: each round samples the labels that the earlier rounds did not find.
    """
    if labels.dtype.kind == "O":
        try:
            return np.array(sorted(set(labels.tolist())), object)
        except TypeError:
            raise DataError("The target has missing values, or mixes types such as text and numbers.") from None
    if labels.dtype.kind in "iub" and len(labels) and type(labels) is np.ndarray:
        extremes = labels.take([labels.argmin(), labels.argmax()])
        if extremes.item(1) - extremes.item(0) == 1:
            return extremes
    distinct = np.unique(_sample_labels(labels))
    while len(labels) >= LABEL_SAMPLE_SIZE and len(distinct) <= max_count:
        _, is_found = _find_class_indices(distinct, labels)
        if is_found.all():
            break
        labels = labels[~is_found]
        distinct = np.unique(np.concatenate([distinct, _sample_labels(labels)]))
    return distinct


def _sample_labels(labels: Array) -> Array:
    """Return up to `LABEL_SAMPLE_SIZE` evenly spaced labels, on the host."""
    sample: Array = to_host(labels[:: 1 + len(labels) // LABEL_SAMPLE_SIZE])
    return sample


def choose_classes(name: str, distinct_labels: Array, row_count: int, task: Task) -> ClassDecision:
    """Decide between classification and regression from the target's sorted ``distinct_labels``."""
    if task == "regression":
        return ClassDecision(None, [])
    label_count = len(distinct_labels)
    if label_count == 1:
        raise DataError(
            f"The target {name!r} is {distinct_labels.tolist()[0]!r} in every row. One class leaves nothing to learn."
        )
    is_binary = label_count == 2 < row_count
    if task == "auto" and distinct_labels.dtype.kind in "iuf" and not is_binary:
        if label_count > min(MAX_AMBIGUOUS_CLASS_COUNT, row_count // 2) or (distinct_labels % 1).any():
            return ClassDecision(None, [])
        note = (
            f"The target has only {label_count} distinct integer values, and was taken as numeric (regression). "
            f"To predict them as classes, use {format_option('loss', 'log_loss')}."
        )
        return ClassDecision(None, [note])
    if distinct_labels.dtype.kind == "f" and label_count > 2 and (distinct_labels % 1).any():
        if distinct_labels[0] >= 0 and distinct_labels[-1] <= 1:
            note = f"The target was taken as a proportion, whose number of trials is the {format_option('weight')}."
            return ClassDecision(None, [note])
        raise DataError(f"The target {name!r} is continuous, but the loss is one for classes. Try the loss mse.")
    check_class_count(name, label_count)
    return ClassDecision(distinct_labels, [])


def check_class_count(name: str, class_count: float) -> None:
    """Raise `DataError` if the target ``name`` has more than `MAX_CLASSES` classes."""
    if class_count > MAX_CLASSES:
        raise DataError(f"The target {name!r} has more than {MAX_CLASSES:,} classes, which is the limit.")
