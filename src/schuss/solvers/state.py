"""The state of a run between epochs, in scalars and host arrays: all that is needed to save and resume it."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import numpy as np

from schuss.data.blocks import Array
from schuss.pickling import Reduction, reduce_to_bytes
from schuss.solvers.convergence import STOP_MESSAGES, Certificate, StopReason

USER_STOP_REASONS = (StopReason.GRADIENT_TOL, StopReason.EARLY_STOPPING, StopReason.CALLBACK)
INTEGER_COLUMNS = ("epoch", "step", "rows_read")


class EpochRecord(NamedTuple):
    """One row of the history. Counts and seconds are cumulative, and a quantity that was not computed is NaN."""

    epoch: int
    step: int
    rows_read: int
    seconds: float
    loss: float
    learning_rate: float
    gradient_norm: float = np.nan
    validation_loss: float = np.nan
    gap: float = np.nan


class History:
    """An immutable sequence of epoch records. Extending the newest version shares its list, so appending is O(1).

    A record may be a plain tuple of the fields of `EpochRecord`, which is ten times cheaper to construct.
    """

    def __init__(self, records: list[tuple[float, ...]] | None = None) -> None:
        self._records = records or []
        self._length = len(self._records)

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> Reduction:
        return reduce_to_bytes(History, self._records[: self._length])

    def with_records(self, records: Iterable[tuple[float, ...]]) -> "History":
        """Return this history followed by ``records``."""
        is_newest = len(self._records) == self._length
        shared = self._records if is_newest else self._records[: self._length]
        shared.extend(records)
        return History(shared)

    def get_first(self) -> EpochRecord | None:
        return EpochRecord._make(self._records[0]) if self._length else None

    def get_last(self, count: int) -> list[EpochRecord]:
        return list(map(EpochRecord._make, self._records[max(self._length - count, 0) : self._length]))

    def to_table(self) -> Array:
        """Return a float array of shape (epochs, fields)."""
        return np.array(self._records[: self._length], dtype=float).reshape(-1, len(EpochRecord._fields))

    @staticmethod
    def from_table(table: Array) -> "History":
        return History([(int(epoch), int(step), int(rows), *rest) for epoch, step, rows, *rest in table.tolist()])

    def to_columns(self) -> dict[str, Array]:
        """Return the columns by name, without the optional ones that are all NaN."""
        columns = zip(EpochRecord._fields, np.ascontiguousarray(self.to_table().T), strict=True)
        return {
            name: column.astype(int) if name in INTEGER_COLUMNS else column
            for name, column in columns
            if name not in EpochRecord._field_defaults or not np.isnan(column).all()
        }


@dataclass
class SolverState:
    """Base class of what a Newton or SDCA solver keeps between epochs. Checkpoints save it, and models do not.

    A subclass is a dataclass whose fields are arrays or JSON values. Its field names are keys of the checkpoint file.
    """

    tag: ClassVar[str]
    """The name of the subclass in a checkpoint."""
    format_1_keys: ClassVar[dict[str, str]] = {}
    """The field for each key of a format 1 checkpoint. The first key identifies the subclass."""
    registry: ClassVar[dict[str, type["SolverState"]]] = {}

    def __init_subclass__(cls) -> None:
        if "tag" in vars(cls):
            cls.registry[cls.tag] = cls


@dataclass
class FirstOrderState:
    """What the first-order and online solvers keep between epochs. A model saves it, for `Model.update`.

    Each array has shape (depth, outputs, features + 1), and is None until a solver allocates it.
    """

    moments: Array | None = None
    """The optimizer's running averages, such as Adam's first and second moments."""
    l1_residuals: Array | None = None
    """The positive and negative residuals of the cumulative L1 penalty."""
    average_lag: Array | None = None
    """The sum of the averaged iterates' differences from the current iterate."""
    snapshot: Array | None = None
    """SVRG's snapshot of the parameters, and the full gradient there."""
    backtracking_rate: float | None = None
    """The last step size that the backtracking line search accepted."""
    online_sums: list[float] | None = None
    """The three running sums from which the online solver sets its step size."""
    finished_block_count: int = 0
    """The number of blocks that the current epoch has finished."""
    partial_loss_sum: float = 0.0
    """The weighted sum of the loss over those blocks."""

    def get_arrays(self) -> dict[str, Array]:
        """Return the allocated arrays by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def map_arrays(self, function: Callable[[Array], Array | None]) -> Self:
        """Return a copy with ``function`` applied to each allocated array."""
        result = copy.copy(self)
        vars(result).update({name: function(array) for name, array in self.get_arrays().items()})
        return result


class BestEpoch(NamedTuple):
    """The epoch with the lowest validation loss so far, which early stopping restores."""

    epoch: int
    validation_loss: float
    params: Array


class AlphaSearch(NamedTuple):
    """The ``alpha`` that cross-validation selected, and the columns of the public ``Model.path``."""

    alpha: float
    path: dict[str, Array]


@dataclass
class TrainingState:
    """The iterate, the counters and the outcome of a run. ``params`` has shape (outputs, features + 1)."""

    params: Array
    solver: str = ""
    epoch: int = 0
    step: int = 0
    rows_read: int = 0
    seconds: float = 0.0
    history: History = field(default_factory=History)

    first_order: FirstOrderState = field(default_factory=FirstOrderState)
    solver_state: SolverState | None = None
    uses_fallback: bool = False
    """A `FallbackSolver` has switched from its primary solver."""
    loss_gradient: Array | None = None
    """After a proximal update with an L1 penalty, the gradient of the mean loss over all rows so far."""
    min_update_step: int = 0
    """The next update starts its schedule at this step or later. The automatic solver sets it to its row count."""
    best_epoch: BestEpoch | None = None
    alpha_search: AlphaSearch | None = None

    gap: float | None = None
    """An upper bound on the relative gap at the solution, of the kind that ``certificate`` names."""
    certificate: str | None = None
    converged: bool = False
    stop_code: StopReason | None = None
    stop_reason: str = ""
    """The public text for ``stop_code``. It is only ever displayed."""
    is_best_epoch_restored: bool = False
    is_objective_estimated: bool = False
    """The final objective of this format 1 model came from a sample of the rows."""

    @property
    def is_stopped(self) -> bool:
        return self.stop_code is not None

    @property
    def is_stopped_by_user(self) -> bool:
        """Whether a stopping rule that the caller chose, and not ``tol`` or ``epochs``, determined the result."""
        return self.stop_code in USER_STOP_REASONS or self.is_best_epoch_restored

    def stop(self, code: StopReason, message: str | None = None) -> None:
        """End the run. ``message`` is required unless `STOP_MESSAGES` has one for ``code``."""
        self.stop_code = code
        self.stop_reason = message or STOP_MESSAGES[code]

    def set_certificate(self, certificate: Certificate | None) -> None:
        self.gap = None if certificate is None else certificate.gap
        self.certificate = None if certificate is None else certificate.kind

    def clear_outcome(self) -> None:
        """Reset the certificate and the stop reason, so that the run can continue on other rows."""
        self.set_certificate(None)
        self.converged = False
        self.stop_code = None
        self.stop_reason = ""
        self.is_best_epoch_restored = False

    def get_solver_state[State: SolverState](self, state_type: type[State]) -> State | None:
        """Return ``solver_state`` if it is a ``state_type``, and otherwise None."""
        return self.solver_state if isinstance(self.solver_state, state_type) else None

    def copy(self) -> Self:
        """Return a copy that shares no array that a solver mutates."""
        return dataclasses.replace(
            self,
            params=self.params.copy(),
            first_order=self.first_order.map_arrays(np.ndarray.copy),
            solver_state=copy.deepcopy(self.solver_state),
        )
