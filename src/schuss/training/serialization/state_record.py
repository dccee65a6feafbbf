"""The saved form of a `TrainingState`, in both models and checkpoints.

Its arrays are ``params``, ``history`` and ``first_order.NAME``. A checkpoint may also have ``solver.NAME``,
``best_params``, ``loss_gradient`` and ``path.NAME``.
"""

import dataclasses
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from schuss.schema import check_array, check_field, parse_record
from schuss.solvers.convergence import StopReason
from schuss.solvers.state import (
    AlphaSearch,
    BestEpoch,
    EpochRecord,
    FirstOrderState,
    History,
    SolverState,
    TrainingState,
)
from schuss.training.serialization import format_1
from schuss.training.serialization.fields import (
    Count,
    JsonObject,
    NamedArrays,
    NonNegativeFloat,
    add_prefix,
    select_prefix,
    to_json_object,
)

FIRST_ORDER_ARRAYS = ("moments", "l1_residuals", "average_lag", "snapshot")


class FirstOrderRecord(msgspec.Struct):
    backtracking_rate: NonNegativeFloat | None
    online_sums: Annotated[list[float], msgspec.Meta(min_length=3, max_length=3)] | None
    finished_block_count: Count
    partial_loss_sum: float


class SolverStateRecord(msgspec.Struct):
    """``type`` is the tag of a `SolverState` subclass, and ``fields`` holds its fields other than arrays."""

    type: str
    fields: dict[str, Any]


class BestEpochRecord(msgspec.Struct):
    epoch: Count
    validation_loss: float


class StateRecord(msgspec.Struct):
    solver: str
    epoch: Count
    step: Count
    rows_read: Count
    seconds: float
    first_order: FirstOrderRecord
    solver_state: SolverStateRecord | None
    uses_fallback: bool
    min_update_step: Count
    best_epoch: BestEpochRecord | None
    selected_alpha: NonNegativeFloat | None
    gap: float | None
    certificate: str | None
    converged: bool
    stop_code: StopReason | None
    stop_reason: str
    is_best_epoch_restored: bool
    is_objective_estimated: bool


def state_to_dict(state: TrainingState) -> tuple[JsonObject, NamedArrays]:
    """Return the record and the arrays that store ``state``."""
    first_order = state.first_order
    arrays = {"params": state.params, "history": state.history.to_table()}
    arrays |= add_prefix("first_order", first_order.get_arrays())
    if state.loss_gradient is not None:
        arrays["loss_gradient"] = state.loss_gradient
    if state.alpha_search is not None:
        arrays |= add_prefix("path", state.alpha_search.path)

    best_record = None
    if state.best_epoch is not None:
        best_record = BestEpochRecord(state.best_epoch.epoch, state.best_epoch.validation_loss)
        arrays["best_params"] = state.best_epoch.params

    solver_record = None
    if state.solver_state is not None:
        solver_record, solver_arrays = _split_solver_state(state.solver_state)
        arrays |= add_prefix("solver", solver_arrays)

    record = StateRecord(
        solver=state.solver,
        epoch=state.epoch,
        step=state.step,
        rows_read=state.rows_read,
        seconds=state.seconds,
        first_order=FirstOrderRecord(
            backtracking_rate=first_order.backtracking_rate,
            online_sums=first_order.online_sums,
            finished_block_count=first_order.finished_block_count,
            partial_loss_sum=first_order.partial_loss_sum,
        ),
        solver_state=solver_record,
        uses_fallback=state.uses_fallback,
        min_update_step=state.min_update_step,
        best_epoch=best_record,
        selected_alpha=state.alpha_search.alpha if state.alpha_search else None,
        gap=state.gap,
        certificate=state.certificate,
        converged=state.converged,
        stop_code=state.stop_code,
        stop_reason=state.stop_reason,
        is_best_epoch_restored=state.is_best_epoch_restored,
        is_objective_estimated=state.is_objective_estimated,
    )
    return to_json_object(record), arrays


def state_from_dict(
    json_object: JsonObject, arrays: NamedArrays, shape: tuple[int, int], dtype: DTypeLike = float
) -> TrainingState:
    """Return the state that `state_to_dict` or format 1 stored. ``params`` must have ``shape`` and ``dtype``."""
    if format_1.is_format_1_state(json_object):
        json_object, arrays = format_1.migrate_state(json_object, arrays)
    record = parse_record(json_object, StateRecord, "state")
    history = check_array("history", arrays.get("history"), (None, len(EpochRecord._fields)))
    state = TrainingState(
        params=check_array("params", arrays.get("params"), shape, dtype),
        solver=record.solver,
        epoch=record.epoch,
        step=record.step,
        rows_read=record.rows_read,
        seconds=record.seconds,
        history=History.from_table(history),
        first_order=_build_first_order_state(record.first_order, arrays, shape, dtype),
        uses_fallback=record.uses_fallback,
        min_update_step=record.min_update_step,
        gap=record.gap,
        certificate=record.certificate,
        converged=record.converged,
        stop_code=record.stop_code,
        stop_reason=record.stop_reason,
        is_best_epoch_restored=record.is_best_epoch_restored,
        is_objective_estimated=record.is_objective_estimated,
    )
    if record.solver_state is not None:
        state.solver_state = _build_solver_state(record.solver_state, select_prefix("solver", arrays))
    if record.best_epoch is not None:
        best_params = check_array("best_params", arrays.get("best_params"), shape, dtype)
        state.best_epoch = BestEpoch(record.best_epoch.epoch, record.best_epoch.validation_loss, best_params)
    if record.selected_alpha is not None:
        state.alpha_search = AlphaSearch(record.selected_alpha, select_prefix("path", arrays))
    if "loss_gradient" in arrays:
        state.loss_gradient = check_array("loss_gradient", arrays["loss_gradient"], shape)
    return state


def _build_first_order_state(
    record: FirstOrderRecord, arrays: NamedArrays, shape: tuple[int, int], dtype: DTypeLike
) -> FirstOrderState:
    """Return the state, with each array checked against ``shape``, since the kernels check no bounds."""
    own_arrays = {
        name: check_array(f"first_order.{name}", array, (None, *shape), dtype)
        for name, array in select_prefix("first_order", arrays).items()
        if name in FIRST_ORDER_ARRAYS and array.size
    }
    if "l1_residuals" in own_arrays:
        check_array("first_order.l1_residuals", own_arrays["l1_residuals"], (2, *shape))
    return FirstOrderState(
        moments=own_arrays.get("moments"),
        l1_residuals=own_arrays.get("l1_residuals"),
        average_lag=own_arrays.get("average_lag"),
        snapshot=own_arrays.get("snapshot"),
        backtracking_rate=record.backtracking_rate,
        online_sums=record.online_sums,
        finished_block_count=record.finished_block_count,
        partial_loss_sum=record.partial_loss_sum,
    )


def _split_solver_state(solver_state: SolverState) -> tuple[SolverStateRecord, NamedArrays]:
    """Return the record of the fields that are JSON values, and the fields that are arrays."""
    values = {field.name: getattr(solver_state, field.name) for field in dataclasses.fields(solver_state)}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    json_values = {name: value for name, value in values.items() if name not in arrays}
    return SolverStateRecord(solver_state.tag, json_values), arrays


def _build_solver_state(record: SolverStateRecord, arrays: NamedArrays) -> SolverState:
    """Invert `_split_solver_state`, and check each field against its annotation."""
    registry = SolverState.registry
    check_field("state.solver_state.type", record.type, record.type in registry, f"one of {sorted(registry)}")
    return parse_record(record.fields | arrays, registry[record.type], "state.solver_state")
