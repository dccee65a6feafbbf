"""Migrate the training state of a format 1 file, which held all solver state in one dictionary of ``numbers``.

Its arrays were all named ``solver.NAME``, and it had no ``stop_code``.
"""

from schuss.schema import parse_record
from schuss.solvers.convergence import StopReason
from schuss.solvers.state import SolverState
from schuss.training.serialization.fields import JsonObject, NamedArrays, add_prefix, select_prefix

ARRAY_NAMES = {
    "moments": "first_order.moments",
    "pulls": "first_order.l1_residuals",
    "lag": "first_order.average_lag",
    "anchor": "first_order.snapshot",
    "best": "best_params",
}
"""The current name of each ``solver.NAME`` array that belongs to no `SolverState`."""

STOP_CODE_BY_PREFIX = {
    "the objective is within": StopReason.CONVERGED,
    "it ran all its epochs": StopReason.MAX_EPOCHS,
    "the gradient's norm fell": StopReason.GRADIENT_TOL,
    "the validation loss did not improve": StopReason.EARLY_STOPPING,
    "the classes are separable": StopReason.SEPARABLE,
    "rounding errors stop": StopReason.NO_PROGRESS,
}
"""Any other ``stop_reason`` came from a callback."""


def is_format_1_state(record: JsonObject) -> bool:
    return "numbers" in record


def migrate_state(record: JsonObject, arrays: NamedArrays) -> tuple[JsonObject, NamedArrays]:
    """Return a format 1 state's record and arrays in the current format, not yet validated."""
    numbers = parse_record(record["numbers"], dict[str, object], "state.numbers")
    stop_reason = parse_record(record.get("stop_reason"), str, "state.stop_reason")
    block_count, loss_sum = parse_record(numbers.get("within_epoch", (0, 0.0)), tuple[int, float], "state.within_epoch")
    old_arrays = select_prefix("solver", arrays)
    solver_record, solver_arrays = _migrate_solver_state(numbers, old_arrays)

    migrated = record | {
        "first_order": {
            "backtracking_rate": numbers.get("rate"),
            "online_sums": numbers.get("sums"),
            "finished_block_count": block_count,
            "partial_loss_sum": loss_sum,
        },
        "solver_state": solver_record,
        "uses_fallback": numbers.get("handed_over", False),
        "min_update_step": numbers.get("rows_seen", 0),
        "best_epoch": None,
        "selected_alpha": numbers.get("alpha"),
        "stop_code": _infer_stop_code(stop_reason),
        "is_best_epoch_restored": "; kept epoch " in stop_reason,
        "is_objective_estimated": record.get("estimated", False),
    }
    if "best" in old_arrays:
        migrated["best_epoch"] = {"epoch": numbers.get("best_epoch"), "validation_loss": numbers.get("best_loss")}
    migrated_arrays = {name: array for name, array in arrays.items() if not name.startswith("solver.")}
    migrated_arrays |= {ARRAY_NAMES[name]: array for name, array in old_arrays.items() if name in ARRAY_NAMES}
    migrated_arrays |= add_prefix("path", select_prefix("path", old_arrays))
    migrated_arrays |= add_prefix("solver", solver_arrays)
    return migrated, migrated_arrays


def _infer_stop_code(stop_reason: str) -> StopReason | None:
    """Return the code for the text of a format 1 ``stop_reason``, or None for an unfinished run."""
    if not stop_reason:
        return None
    codes = (code for prefix, code in STOP_CODE_BY_PREFIX.items() if stop_reason.startswith(prefix))
    return next(codes, StopReason.CALLBACK)


def _migrate_solver_state(numbers: dict[str, object], arrays: NamedArrays) -> tuple[JsonObject | None, NamedArrays]:
    """Return the record and arrays of the `SolverState` whose first format 1 key is present, if there is one."""
    newton_numbers = parse_record(numbers.get("pace", {}), dict[str, object], "state.numbers.pace")
    numbers = numbers | {f"pace.{name}": value for name, value in newton_numbers.items()}
    # Proximal-point SDCA had both a number and an array under the key "gaps".
    numbers = {f"numbers.{key}" if key in arrays else key: value for key, value in numbers.items()}
    for tag, state_type in SolverState.registry.items():
        field_names = state_type.format_1_keys
        if next(iter(field_names), None) in numbers.keys() | arrays.keys():
            values = {field_names[key]: value for key, value in numbers.items() if key in field_names}
            own_arrays = {field_names[key]: array for key, array in arrays.items() if key in field_names}
            return {"type": tag, "fields": values}, own_arrays
    return None, {}
