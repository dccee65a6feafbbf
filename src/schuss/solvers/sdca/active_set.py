"""The order in which an epoch of proximal-point SDCA visits the rows of one output: nested active sets.

Most dual variables soon stay at a bound. So the rows that a sweep changed, or found near a non-smooth point of the
loss, get sweeps of their own before the others are visited again. The nesting continues down to about as many rows as
features. Each active set is a prefix of one array of row indices, and a stack of levels holds their sizes.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel
from schuss.backends.cpu.row_access import KernelMatrix
from schuss.backends.local_executor import MIN_THREAD_WORK
from schuss.data.blocks import Array
from schuss.solvers.sdca.base import SDCABase, shuffle_in_runs
from schuss.solvers.sdca.proximal_kernels import (
    OutputLoss,
    Subproblem,
    SweepResult,
    balance_kernel,
    move_prox_center,
    sweep_kernel,
    sweep_rows,
)

INITIAL_DISTANCE_FACTOR = 3.0
"""An epoch starts with the rows whose scores are within this many typical distances of a non-smooth point."""

MAX_NESTED_FRACTION = 0.7
NESTED_GAP_FRACTION = 0.1
NESTED_STEP_FACTOR = 3
"""If under `MAX_NESTED_FRACTION` of a sweep's rows stay active, they become a new level. It aims to reduce the sweep's
gap to `NESTED_GAP_FRACTION` of itself, in at most `NESTED_STEP_FACTOR` times the sweep's steps."""

MIN_NESTED_TARGET_FRACTION = 0.7
"""A level's target gap is at least this fraction of its parent's."""

MAX_LEVELS = 64
"""Enough for `MAX_NESTED_FRACTION` to reduce 2^32 rows to none."""

MAX_SWEEPS = 300
MAX_STEPS_PER_ROW = 6
MIN_BUDGET_ROWS = 5000
"""The limits on an epoch. A smaller data set gets the steps of `MIN_BUDGET_ROWS` rows."""

ROW_WORK = 30
"""The work of a step besides reading its row, in entries."""

MAX_INLINE_SWEEP_WORK = 1e5
"""The largest sweep that `_schedule_kernel` runs without returning. Ctrl-C may wait for a whole epoch of them."""

MIN_PARTITION_WORK = MIN_THREAD_WORK / 2
MIN_PARTITION_ROWS_PER_FEATURE = 2
"""With fewer rows, a partition's updates interfere too much with those of the others."""

# The fields of a level: its row count, its target gap, and the epoch's step count at which it is abandoned.
ROW_COUNT, TARGET_GAP, STEP_LIMIT = range(3)


class ScheduleConfig(NamedTuple):
    """The constants of one epoch."""

    row_entries: float
    seed: int
    max_inline_rows: int


class ScheduleState(NamedTuple):
    """The progress of one epoch."""

    typical_distance: float
    """The mean distance from a non-smooth point of the rows that were last changed."""
    level: int = 0
    step_count: int = 0
    sweep_count: int = 0
    pending_work: float = 1.0
    """The work since the proximal center last moved."""
    prox_gap: float = 0.0
    """The term of the duality gap from the last move of the proximal center."""


@lazy_kernel
def _partition_kernel(rows: Array, distances: Array, typical_distance: float, order: Array) -> int:
    """Store ``rows`` in ``order``, those near a non-smooth point first, and return how many are near."""
    near_count = 0
    for i in range(len(rows)):
        # Storing at both ends avoids a branch that cannot be predicted.
        order[near_count] = order[len(rows) - 1 - i + near_count] = rows[i]
        near_count += distances[rows[i]] <= INITIAL_DISTANCE_FACTOR * typical_distance
    return near_count


@lazy_kernel
def _schedule_kernel(
    X: KernelMatrix,
    loss: OutputLoss,
    subproblem: Subproblem,
    order: Array,
    levels: Array,
    config: ScheduleConfig,
    state: ScheduleState,
    result: SweepResult,
) -> tuple[int, tuple[float, int, int, int, float, float]]:
    """Continue an epoch after a sweep with this ``result``. Return the next sweep's row count, and the state's fields.

    Sweeps of up to ``config.max_inline_rows`` rows run here, and the caller runs each larger one. A row count of 0
    ends the epoch.
    """
    typical_distance, level, step_count, sweep_count, pending_work, prox_gap = state
    while True:
        if sweep_count:
            row_count = int(levels[level, ROW_COUNT])
            target_gap = levels[level, TARGET_GAP]
            if result.changed_count:
                typical_distance = result.distance_sum / result.changed_count
            step_count += row_count
            pending_work += row_count * (config.row_entries + ROW_WORK)
            if pending_work >= len(subproblem.feature_center):  # amortizes a loop over all features
                prox_gap = move_prox_center(subproblem)
                pending_work = 0.0
            gap = result.gap_sum + prox_gap
            if not gap > target_gap:
                level -= 1
            elif result.active_count < row_count * MAX_NESTED_FRACTION:
                if level == 0 and gap * NESTED_GAP_FRACTION < target_gap:
                    levels[0, ROW_COUNT] = 0  # the pass for the duality gap will check the other rows
                level += 1
                levels[level, ROW_COUNT] = result.active_count
                levels[level, TARGET_GAP] = max(MIN_NESTED_TARGET_FRACTION * target_gap, gap * NESTED_GAP_FRACTION)
                step_limit = step_count + NESTED_STEP_FACTOR * row_count
                levels[level, STEP_LIMIT] = min(levels[level - 1, STEP_LIMIT], step_limit)

        if sweep_count >= MAX_SWEEPS:
            level = -1
        while level >= 0 and not (levels[level, ROW_COUNT] and step_count < levels[level, STEP_LIMIT]):
            level -= 1
        rows = order[: int(levels[level, ROW_COUNT]) if level >= 0 else 0]
        shuffle_in_runs(rows, config.row_entries, config.seed * MAX_SWEEPS + sweep_count)
        sweep_count += 1
        if pending_work and level < 0:
            move_prox_center(subproblem)
        if not 0 < len(rows) <= config.max_inline_rows:
            return len(rows), (typical_distance, level, step_count, sweep_count, pending_work, prox_gap)
        fields = sweep_rows(X, loss, subproblem, 1.0, typical_distance, rows, subproblem.coef, subproblem.scalars)
        result = SweepResult(*fields)


def run_sweeps(
    solver: SDCABase,
    loss: OutputLoss,
    subproblem: Subproblem,
    distances: Array,
    typical_distance: float,
    target_gap: float,
    seed: int,
    thread_count: int,
) -> ScheduleState:
    """Update ``loss.dual_coef`` and ``subproblem`` until the gap is about ``target_gap``, or the steps run out.

    The parameters end in ``subproblem.prox_center``. With an intercept, the dual variables end with a sum of 0.
    """
    operator = solver.operator
    row_work = operator.row_entries + ROW_WORK
    order = np.empty_like(solver.rows)
    levels = np.empty((MAX_LEVELS, 3))
    levels[0, ROW_COUNT] = _partition_kernel()(solver.rows, distances, typical_distance, order)
    levels[0, TARGET_GAP] = target_gap
    levels[0, STEP_LIMIT] = MAX_STEPS_PER_ROW * max(len(order), MIN_BUDGET_ROWS)
    config = ScheduleConfig(operator.row_entries, seed, int(MAX_INLINE_SWEEP_WORK / row_work))
    continue_epoch = partial(_schedule_kernel(operator.layout), operator.X, loss, subproblem, order, levels, config)

    state = ScheduleState(typical_distance)
    result = SweepResult(0, 0, 0.0, 0.0)
    while True:
        row_count, state_fields = continue_epoch(state, result)
        state = ScheduleState(*state_fields)
        if not row_count:
            break
        result = _run_large_sweep(solver, loss, subproblem, order[:row_count], state.typical_distance, thread_count)
    has_intercept = subproblem.step_sizes[-1] != 0
    if has_intercept:
        balance_kernel()(loss, order)
    return state


def _run_large_sweep(
    solver: SDCABase, loss: OutputLoss, subproblem: Subproblem, rows: Array, typical_distance: float, thread_count: int
) -> SweepResult:
    """Do what `sweep_rows` does, in interruptible calls on up to ``thread_count`` threads."""
    operator = solver.operator
    row_work = operator.row_entries + ROW_WORK
    max_count_by_work = int(len(rows) * row_work / MIN_PARTITION_WORK)
    max_count_by_rows = len(rows) // max(MIN_PARTITION_ROWS_PER_FEATURE * operator.feature_count, 1)
    partition_count = max(1, min(thread_count, max_count_by_work, max_count_by_rows))
    kernel = sweep_kernel(operator.layout)
    sweep = partial(kernel, operator.X, loss, subproblem, float(partition_count), typical_distance)
    shared = subproblem.coef, subproblem.scalars
    partitions, result_fields = solver.sweep_partitions(sweep, rows, row_work, partition_count, shared)
    results = list(map(SweepResult._make, result_fields))
    if len(partitions) > 1:
        # Each partition has its active rows at its own front.
        active = [partition[: result.active_count] for partition, result in zip(partitions, results, strict=True)]
        inactive = [partition[result.active_count :] for partition, result in zip(partitions, results, strict=True)]
        rows[:] = np.concatenate(active + inactive)
    return SweepResult._make(map(sum, zip(*results, strict=True)))
