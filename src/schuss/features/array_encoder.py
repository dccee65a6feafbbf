"""The encoder of rows that are already numbers: arrays, lists and sparse matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, TypedDict, overload

import numpy as np

from schuss.data.blocks import Array, Block, Csr, Matrix
from schuss.data.device import ForeignArray, get_device, to_host
from schuss.data.memory_layout import to_row_major
from schuss.errors import DataError, OptionError
from schuss.features.encoder import EncodedBatch, Encoder
from schuss.features.groups import compute_vector_keys
from schuss.features.matrices import InputData, as_matrix, is_real_matrix
from schuss.features.targets import (
    ClassDecision,
    Outcome,
    OutcomeRecord,
    Task,
    VectorArgument,
    as_vector,
    as_weights,
    compute_total_offset,
    format_row_number,
    infer_classes,
)
from schuss.io.locations import RowLocator
from schuss.options import Settings
from schuss.pickling import Reduction, reduce_to_bytes
from schuss.schema import check_field, parse_record

MAX_FEATURE_COUNT = 2**62


@dataclass(frozen=True)
class NumberedNames(Sequence[str]):
    """Names such as ``x0`` and ``x1``, which are built on demand since there may be millions."""

    prefix: str
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [f"{self.prefix}{number}" for number in self.numbers[index]]
        return f"{self.prefix}{self.numbers[index]}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == len(self) and self[:] == list(other)


class ArrayEncoderRecord(TypedDict):
    """The saved form of `ArrayEncoder`."""

    type: Literal["array"]
    outcome: OutcomeRecord
    feature_count: int
    first_index: int | None
    notes: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class ArrayEncoder(Encoder):
    """Takes columns by position, unchanged. ``first_index`` is 0 or 1 if training read a LIBSVM file."""

    outcome: Outcome
    feature_count: int
    notes: list[str]
    first_index: int | None = None

    @property
    def feature_names(self) -> Sequence[str]:
        start = self.first_index or 0
        return NumberedNames("x" if self.first_index is None else "", range(start, start + self.feature_count))

    def get_raw_matrix(self, data: InputData) -> ForeignArray | None:
        if self.outcome.offset or self.outcome.exposure:
            return None
        is_supported = type(data) is np.ndarray or (type(data).__module__.startswith("scipy.") and data.format == "csc")
        return data if is_supported and is_real_matrix(data, self.feature_count) else None

    def encode_array(
        self,
        data: ForeignArray,
        labeled: bool,
        target: VectorArgument,
        weight: VectorArgument,
        offset: VectorArgument,
        exposure: VectorArgument,
        groups: VectorArgument = None,
    ) -> EncodedBatch:
        """Return new rows as one batch. If they are ``labeled``, it has the target and omits rows of weight 0."""
        X = as_matrix(data, self.feature_count)
        row_count, column_count = X.shape
        if column_count != self.feature_count:
            raise DataError(
                f"The data has {column_count:,} features, but the model was trained on {self.feature_count:,}."
            )
        self.outcome.check_offsets(offset, exposure)
        if not labeled:
            return EncodedBatch(Block(X, offset=compute_total_offset(offset, exposure, row_count)))
        block, labels, locate_row = select_weighted_rows(X, target, weight, offset, exposure, groups)
        targets = self.outcome.encode_target(to_host(labels), locate_row)
        block = replace(block, target=targets)
        return EncodedBatch(block, skipped_row_count=row_count - len(labels))

    def to_dict(self) -> ArrayEncoderRecord:
        return ArrayEncoderRecord(
            type="array",
            outcome=self.outcome.to_dict(),
            feature_count=self.feature_count,
            first_index=self.first_index,
            notes=self.notes,
        )

    @classmethod
    def from_dict(cls, value: object, path: str) -> Self:
        """Invert `to_dict`, or raise `ModelFileError`. ``path`` locates the record in error messages."""
        record = parse_record(value, ArrayEncoderRecord, path)
        feature_count = record["feature_count"]
        first_index = record["first_index"]
        check_field(f"{path}.feature_count", feature_count, 0 < feature_count < MAX_FEATURE_COUNT, "a positive count")
        check_field(f"{path}.first_index", first_index, first_index in (None, 0, 1), "0, 1 or null")
        return cls(Outcome.from_dict(record["outcome"], f"{path}.outcome"), feature_count, record["notes"], first_index)

    def __reduce__(self) -> Reduction:
        return reduce_to_bytes(ArrayEncoder, self.outcome, self.feature_count, self.notes, self.first_index)


class WeightedRows(NamedTuple):
    """The rows of positive weight: a block without a target, the labels as given, and the rows' original locations."""

    block: Block
    labels: Array
    locate_row: RowLocator


def select_weighted_rows(
    X: Matrix,
    target: VectorArgument,
    weight: VectorArgument,
    offset: VectorArgument,
    exposure: VectorArgument,
    groups: VectorArgument = None,
) -> WeightedRows:
    """Validate the vectors that accompany ``X``, and drop the rows of weight 0 before their other values are read."""
    row_count = X.shape[0]
    if target is None:
        raise DataError("The target is missing. Pass one value for each row.")
    if row_count == 0:
        raise DataError("The data has no rows.")
    for value in (weight, offset, exposure, groups, target if row_count > 1 else None):  # a string can be a label
        if isinstance(value, str):
            raise OptionError(f"An array has no column named {value!r}. Pass that column's values instead.")
    labels = as_vector(target, "target", row_count, keep_on_device=get_device(X) is not None)
    weights = None if weight is None else as_weights(weight, row_count)
    groups = None if groups is None else as_vector(groups, "groups", row_count)
    if weights is None or weights.all():
        keys = None if groups is None else compute_vector_keys(groups, format_row_number)
        offsets = compute_total_offset(offset, exposure, row_count)
        return WeightedRows(Block(X, None, weights, offsets, keys), labels, format_row_number)

    row_indices = np.flatnonzero(weights)
    if len(row_indices) == 0:
        raise DataError("Every weight is zero, so there are no rows to learn from.")

    def locate_row(row_index: int) -> str:
        return format_row_number(int(row_indices[row_index]))

    if offset is not None:
        offset = as_vector(offset, "offset", row_count)[row_indices]
    if exposure is not None:
        exposure = as_vector(exposure, "exposure", row_count)[row_indices]
    offsets = compute_total_offset(offset, exposure, len(row_indices), locate_row)
    X = Block(X).take_rows(np.asarray(row_indices, like=X.indptr if isinstance(X, Csr) else X)).X
    keys = None if groups is None else compute_vector_keys(groups[row_indices], locate_row)
    return WeightedRows(Block(X, None, weights[row_indices], offsets, keys), to_host(labels)[row_indices], locate_row)


def fit_array_encoder(
    data: ForeignArray, target: VectorArgument, settings: Settings, task: Task, target_name: str
) -> tuple[ArrayEncoder, Block]:
    """Return the encoder of an array and its rows, which are neither copied nor scanned if their layout allows."""
    is_automatic_solver = settings.optimizer == settings.learning_rate == "auto"
    X = as_matrix(to_row_major(data, settings.threads, may_densify=is_automatic_solver))
    block, labels, locate_row = select_weighted_rows(
        X, target, settings.weight, settings.offset, settings.exposure, settings.groups
    )
    row_count, feature_count = X.shape
    if feature_count == 0:
        raise DataError("The data has no columns.")
    decision = infer_classes(target_name, labels, task, locate_row)
    encoder = build_array_encoder(target_name, decision, settings, feature_count, row_count - len(labels))
    return encoder, replace(block, target=encoder.outcome.encode_target(labels, locate_row))


def build_array_encoder(
    target_name: str, decision: ClassDecision, settings: Settings, feature_count: int, zero_weight_count: int
) -> ArrayEncoder:
    """Return the encoder of an array from which ``zero_weight_count`` rows were dropped."""
    classes, notes = decision
    if zero_weight_count:
        notes = [*notes, f"Rows left out for a weight of 0: {zero_weight_count:,}."]
    origins = (None if values is None else True for values in (settings.weight, settings.offset, settings.exposure))
    return ArrayEncoder(Outcome(target_name, classes, *origins), feature_count, notes)
