"""The `EpochTask` that a first-order solver sends to each block: its shuffle keys and its learning rates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from schuss.backends.executor import BlockResult
from schuss.backends.queries import OptimizerState, UpdateConfig
from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option
from schuss.formulas.schedules import Schedule, Warmup
from schuss.formulas.shuffling import generate_epoch_keys

type RateFunction = Callable[[int], float | Array]
"""Maps the number of updates so far to a learning rate: a `Schedule`, or a user's function."""


class EpochOperator(Protocol):
    """The part of `BlockOperator` that runs epochs, which `FunctionOperator` also implements."""

    def count_rows(self, config: UpdateConfig, /) -> int: ...

    def run_epochs(
        self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, keys: Array, /
    ) -> Array: ...


def compute_rates(schedule: RateFunction, first_step: int, step_count: int) -> Array:
    """Return the learning rates of ``step_count`` updates, or a single rate if the schedule is constant."""
    if isinstance(schedule, Warmup):
        rates = compute_rates(schedule.schedule, first_step, step_count)
        if first_step >= schedule.steps:
            return rates
        return rates * schedule.compute_factor(np.arange(first_step, first_step + step_count))
    if isinstance(schedule, Schedule):
        steps = first_step if schedule.is_constant else np.arange(first_step, first_step + step_count)
        return np.array(schedule(steps), float, copy=None, ndmin=1)
    rates = np.fromiter(map(schedule, range(first_step, first_step + step_count)), float, step_count)
    is_valid = np.isfinite(rates) & (rates >= 0)
    if not is_valid.all():
        index = int(np.argmin(is_valid))
        raise OptionError(
            f"{format_option('learning_rate')} must return a finite number of at least 0, "
            f"but returned {rates[index]} at step {first_step + index}."
        )
    return rates


def shuffle_blocks(seed: int | None, epoch: int, block_count: int) -> Sequence[int]:
    """Return the order in which ``epoch`` visits the blocks. A ``seed`` of None keeps the stored order."""
    if seed is None or block_count == 1:
        return range(block_count)
    order: list[int] = np.random.default_rng([seed, epoch]).permutation(block_count).tolist()
    return order


@dataclass(frozen=True, eq=False, repr=False)
class EpochSequence:
    """An `EpochTask` of ``epoch_count`` epochs from ``first_epoch`` on. A ``seed`` of None disables shuffling."""

    config: UpdateConfig
    schedule: RateFunction
    seed: int | None
    first_epoch: int
    epoch_count: int

    def get_block_order(self, block_count: int) -> Sequence[int]:
        return shuffle_blocks(self.seed, self.first_epoch, block_count)

    def count_averaged_iterates(self, step_count: int) -> int:
        return max(step_count - self.config.average_from, 0)

    def __call__(self, operator: EpochOperator, block_index: int, state: OptimizerState, step: int) -> BlockResult:
        steps_per_epoch = -(-operator.count_rows(self.config) // self.config.batch_size)
        if self.seed is None or steps_per_epoch <= 1:
            keys = np.zeros((self.epoch_count, 0), np.uint32)
        else:
            keys = generate_epoch_keys(self.seed, block_index, self.first_epoch, self.epoch_count)
        rates = compute_rates(self.schedule, step, steps_per_epoch * self.epoch_count)
        is_constant = len(rates) <= 1
        last_rates = rates.repeat(self.epoch_count) if is_constant else rates[steps_per_epoch - 1 :: steps_per_epoch]
        epoch_totals = operator.run_epochs(self.config, state, step, rates, keys)
        return BlockResult(epoch_totals, steps_per_epoch, last_rates)
