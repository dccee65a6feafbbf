"""`FallbackSolver`, on stub solvers."""

import numpy as np
import pytest

from schuss.solvers.base import StepResult
from schuss.solvers.fallback import FallbackSolver
from schuss.solvers.state import SolverState, TrainingState


class StubSolver:
    """Returns the given results in order."""

    def __init__(self, name, *results):
        self.name = name
        self.results = list(results)

    def run_epochs(self, state, max_epoch_count, save_checkpoint):
        return self.results.pop(0)


@pytest.fixture
def state():
    return TrainingState(np.zeros((1, 2)), solver_state=SolverState())


def run_epoch(solver, state):
    return solver.run_epochs(state, 1, lambda: None).losses


def build_fallback():
    return StubSolver("second", StepResult([2.0], [1.0]))


def test_fallback_is_not_built_without_a_stall(state):
    solver = FallbackSolver(StubSolver("first", StepResult([1.0], [1.0])), pytest.fail)
    assert run_epoch(solver, state) == [1.0]
    assert solver.name == "first"


def test_stalled_epoch_is_reported_before_the_switch(state):
    solver = FallbackSolver(StubSolver("first", StepResult([1.0], [1.0], is_stalled=True)), build_fallback)
    assert run_epoch(solver, state) == [1.0]
    assert solver.name == "first"
    assert state.solver_state is None
    assert run_epoch(solver, state) == [2.0]
    assert solver.name == "first, then second"


def test_stall_without_an_epoch_switches_at_once(state):
    solver = FallbackSolver(StubSolver("first", StepResult([], [], is_stalled=True)), build_fallback)
    assert run_epoch(solver, state) == [2.0]


def test_resumed_state_skips_the_primary(state):
    state.uses_fallback = True
    assert run_epoch(FallbackSolver(StubSolver("first"), build_fallback), state) == [2.0]
    assert state.solver_state is not None
