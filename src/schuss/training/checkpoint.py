"""Save a run's state periodically, and resume from it only if the data and the options are the same."""

import dataclasses
import os
import time
import zlib
from collections.abc import Iterable, Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from schuss import archive
from schuss.data.blocks import Array, Csr
from schuss.errors import DataError, OptionError, format_option
from schuss.formulas.formula import Formula
from schuss.options import ROW_OPTIONS, Settings, get_option_names
from schuss.schema import parse_record
from schuss.solvers.state import TrainingState
from schuss.training.serialization.fields import add_prefix, select_prefix

if TYPE_CHECKING:
    from schuss.backends.block_operator import BlockOperator
    from schuss.backends.executor import Executor

SEARCH_PREFIX = "search"

MAX_SAVE_TIME_FRACTION = 0.02
"""The fraction of a run's time that saving checkpoints may take."""


class CheckpointRecord(TypedDict):
    """The JSON part of a checkpoint."""

    defaults_version: NotRequired[int]
    """Absent from format 1."""
    options: dict[str, str]
    """The canonical string of each option that affects the iterates."""
    data: str
    """The result of `compute_data_fingerprint`."""
    state: dict[str, Any] | None
    """A `StateRecord`, which is parsed after migration. None during an additive model's search."""


class Checkpoint:
    """The checkpoint file of one run."""

    def __init__(self, path: archive.FilePath, settings: Settings, data_fingerprint: str) -> None:
        self.path = path
        self.data_fingerprint = data_fingerprint
        self.defaults_version = settings.defaults_version
        # The row options only select data, which the fingerprint covers.
        groups = "model", "network", "objective", "optimizer", "stopping"
        names = [name for name in get_option_names(*groups) if name not in ROW_OPTIONS]
        self.options = {name: to_canonical_string(getattr(settings, name)) for name in names}
        if not isinstance(settings.validation, float | None):
            self.options["validation"] = "a data set"
        self.next_save_time = 0.0
        self._search_arrays: dict[str, Array] = {}

    def load_state(self, shape: tuple[int, int], dtype: DTypeLike = float) -> TrainingState | None:
        """Return the saved state, whose ``params`` must have this ``shape`` and ``dtype``, or None without a file.

        Raise `OptionError` or `DataError` if the file belongs to another run.
        """
        # Importing a solver registers the type of its saved state.
        import schuss.solvers.coordinate.solver
        import schuss.solvers.lbfgs.solver
        import schuss.solvers.row_space
        import schuss.solvers.sdca.proximal_sdca
        import schuss.solvers.sdca.sdca  # noqa: F401
        from schuss.training.serialization.state_record import state_from_dict

        if not os.path.exists(self.path):
            return None
        record, arrays = self._read_own_file()
        if record["state"] is None:
            return None
        with archive.translate_parse_errors(self.path):
            return state_from_dict(record["state"], arrays, shape, dtype)

    def load_search(self) -> dict[str, Array]:
        """Return the arrays of the last `save_search`, if there are any."""
        if os.path.exists(self.path):
            self._search_arrays = select_prefix(SEARCH_PREFIX, self._read_own_file()[1])
        return self._search_arrays

    def save_search(self, arrays: dict[str, Array]) -> None:
        """Save the state of a search that precedes the run. Every later save repeats it."""
        self._search_arrays = arrays
        self._write_file(None, {})

    def _read_own_file(self) -> tuple[CheckpointRecord, dict[str, Array]]:
        record, arrays = _read_checkpoint(self.path)
        remedy = f"Repeat the first call, or give {format_option('checkpoint')} another path to start afresh."
        changes = [
            f"{format_option(name)} was {record['options'][name]} and is now {value}"
            for name, value in self.options.items()
            if record["options"].get(name, value) != value
        ]
        if changes:
            raise OptionError(f"The checkpoint {self.path} belongs to other options: {'; '.join(changes)}. {remedy}")
        if record["data"] != self.data_fingerprint:
            raise DataError(
                f"The checkpoint {self.path} belongs to other data: its rows, its columns, the way they are read or "
                f"the memory budget changed. {remedy}"
            )
        return record, arrays

    def save_state(self, state: TrainingState) -> None:
        """Save ``state`` if the run has stopped, or if saving stays within `MAX_SAVE_TIME_FRACTION`."""
        from schuss.training.serialization.state_record import state_to_dict

        start_time = time.monotonic()
        if start_time < self.next_save_time and not state.is_stopped:
            return
        self._write_file(*state_to_dict(state))
        self.next_save_time = start_time + (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION

    def _write_file(self, state_record: dict[str, Any] | None, arrays: dict[str, Array]) -> None:
        record = CheckpointRecord(
            defaults_version=self.defaults_version,
            options=self.options,
            data=self.data_fingerprint,
            state=state_record,
        )
        archive.write_archive(self.path, "checkpoint", record, arrays | add_prefix(SEARCH_PREFIX, self._search_arrays))


def open_checkpoint(
    settings: Settings, executors: Iterable["Executor | None"], previous_params: Array | None
) -> Checkpoint | None:
    """Return the checkpoint that ``settings`` name, if any. Its fingerprint takes a pass over the ``executors``."""
    if settings.checkpoint is None:
        return None
    return Checkpoint(settings.checkpoint, settings, compute_data_fingerprint(filter(None, executors), previous_params))


def restore_defaults_version(settings: Settings) -> Settings:
    """Return ``settings`` with the ``defaults_version`` of the checkpoint that they name, if that file exists.

    Call it before the data is read: a checkpoint holds no encoder, so its rows must be encoded as they first were.
    """
    if settings.checkpoint is None or not os.path.exists(settings.checkpoint):
        return settings
    record, _ = _read_checkpoint(settings.checkpoint)
    return dataclasses.replace(settings, defaults_version=record.get("defaults_version", 1))


def _read_checkpoint(path: archive.FilePath) -> tuple[CheckpointRecord, dict[str, Array]]:
    """Return a checkpoint's validated record, and its arrays."""
    record, arrays = archive.read_archive(path, "checkpoint")
    return parse_record(record, CheckpointRecord, "checkpoint"), arrays


def compute_data_fingerprint(executors: Iterable["Executor"], previous_params: Array | None) -> str:
    """Return a checksum of the rows of ``executors``, and of the parameters that an update starts from.

    Saved checkpoints hold this value, so the ``repr`` that it hashes must not change.
    """
    blocks = [sorted(executor.map_reduce(_fingerprint_block, whole_blocks=True)) for executor in executors]
    description = repr([blocks, None if previous_params is None else previous_params.tobytes()])
    return str([zlib.crc32(description.encode())])


def _fingerprint_block(operator: "BlockOperator") -> list[tuple[int, int, list[int]]]:
    """Return ``[(first row, feature count, checksums)]``, a list so that the reduction concatenates the blocks."""
    block = operator.block
    X = block.X
    if isinstance(X, Csr):
        entries = slice(int(X.indptr[0]), int(X.indptr[-1]))
        arrays = [X.data[entries], X.indices[entries], X.indptr - X.indptr[0]]
    else:
        arrays = [X]
    arrays += [vector for vector in (block.target, block.weight, block.offset) if vector is not None]
    return [(operator.first_row, X.shape[1], [_compute_crc32(operator.to_host(array)) for array in arrays])]


def _compute_crc32(array: Array) -> int:
    """Return the CRC-32 of the array's bytes in C order."""
    return zlib.crc32(np.ascontiguousarray(array).data)


def to_canonical_string(value: object) -> str:
    """Return a string that is the same for an equal option value in another process. Files store it."""
    if isinstance(value, (str, bool, NoneType)):
        return repr(value)
    if isinstance(value, (int, float, np.number)):
        return f"{float(value):.17g}"
    if isinstance(value, Formula):
        return f"{value.name}{value.get_parameters() or ''}"
    if isinstance(value, Mapping):
        return repr(sorted((str(key), to_canonical_string(item)) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return f"({', '.join(map(to_canonical_string, value))})"
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"array [{_compute_crc32(value)}]"
    if network := getattr(getattr(value, "fit", None), "network", None):
        return to_canonical_string(network.params)
    if hasattr(value, "coef") and hasattr(value, "intercept"):
        return to_canonical_string((value.coef, value.intercept))
    name = str(getattr(value, "__qualname__", type(value).__name__))
    if not callable(value) or isinstance(value, type):
        return name
    # The value is a schedule. All lambdas share one name, so their constants and first rate distinguish them.
    constants = getattr(getattr(value, "__code__", None), "co_consts", ())
    numbers = [constant for constant in constants if isinstance(constant, int | float)]
    return f"{name}{to_canonical_string(numbers)} from {value(0)}"
