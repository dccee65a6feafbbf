"""Build a first-order solver for a linear model: its `UpdateConfig`, its schedule and its class."""

import dataclasses

import numpy as np

from schuss.backends.cpu.epochs.epoch_runner import estimate_pass_work
from schuss.backends.cpu.epochs.svrg import InKernelSVRGConfig
from schuss.backends.queries import UpdateConfig
from schuss.backends.selection import is_in_host_memory
from schuss.data.blocks import Array
from schuss.formulas.optimizers import SGD, SVRG, Optimizer
from schuss.formulas.penalty import L1_RESIDUAL_DECAY
from schuss.problem.problem import Problem
from schuss.problem.statistics import FeatureStatistics
from schuss.problem.transform import ParameterTransform
from schuss.solvers.base import Solver
from schuss.solvers.config import SolverConfig
from schuss.solvers.first_order.learning_rates import select_schedule, select_update_schedule
from schuss.solvers.first_order.solver import BacktrackingSolver, FirstOrderSolver, RecenteredSolver

MAX_IN_KERNEL_SVRG_WORK = 1e6
"""Up to this work in a pass, Python's overhead outweighs a parallel pass, so SVRG's kernel takes its own snapshots."""

DENSITY_RTOL = 1e-9


def needs_density(problem: Problem, config: SolverConfig) -> bool:
    """Return whether updates skip the features that a batch lacks, and so need densities, which cost a pass."""
    optimizer = config.optimizer or SGD()
    is_plain_sgd = type(optimizer).direction is Optimizer.direction and not isinstance(optimizer, SVRG)
    is_clipped = config.max_gradient_norm is not None
    return problem.targets.is_sparse and (not is_plain_sgd or is_clipped or problem.penalty.has_l1)


def _is_small_cpu_block(problem: Problem) -> bool:
    """Return whether the rows are one block in host memory, within `MAX_IN_KERNEL_SVRG_WORK`."""
    executor = problem.executor
    if not is_in_host_memory(executor) or executor.block_count != 1:
        return False
    work = estimate_pass_work(executor.get_operator(0).block) * problem.data_fit.output_count
    return work <= MAX_IN_KERNEL_SVRG_WORK


def _compute_density(problem: Problem, statistics: FeatureStatistics | None) -> Array:
    """Return each parameter's density. ``statistics`` may cover earlier rows too, as in an update."""
    density = problem.feature_statistics.density
    # A few new rows cannot tell how rare a feature is. But an update on the same rows must continue bitwise.
    if statistics is not None and not np.allclose(statistics.density, density, rtol=DENSITY_RTOL, atol=0):
        density = statistics.density
    return np.append(density, 1.0)


def _build_update_config(
    problem: Problem, config: SolverConfig, transform: ParameterTransform, density: Array | None
) -> UpdateConfig:
    """Return the settings for steps in the standardized coordinates of ``transform``."""
    optimizer = config.optimizer or SGD()
    is_svrg = isinstance(optimizer, SVRG)
    batch_size = min(config.batch_size or problem.row_count, problem.row_count)
    is_noisy = (batch_size < problem.row_count or config.batch_size == 1) and not is_svrg
    config_type = InKernelSVRGConfig if is_svrg and _is_small_cpu_block(problem) else UpdateConfig
    return config_type(
        data_fit=problem.data_fit,
        optimizer=optimizer,
        batch_size=batch_size,
        center=np.concatenate((transform.center, [0.0])),
        inverse_scale=transform.inverse_scale,
        penalty=problem.penalty,
        density=np.ones(problem.shape[1]) if density is None else density,
        l1_memory=L1_RESIDUAL_DECAY if is_noisy else 0.0,
        average_from=config.average_from,
        max_gradient_norm=config.max_gradient_norm,
    )


def build_first_order_solver(
    problem: Problem, config: SolverConfig, statistics: FeatureStatistics | None = None
) -> tuple[Solver, SolverConfig]:
    """Return the solver for ``config.optimizer``, and ``config`` with a schedule in place of ``"auto"``."""
    density = _compute_density(problem, statistics) if needs_density(problem, config) else None
    update_config = _build_update_config(problem, config, problem.transform, density)
    if config.schedule == "backtracking":
        return BacktrackingSolver(problem, update_config), config
    schedule = config.schedule
    if not callable(schedule):
        schedule = select_schedule(problem, update_config)
        config = dataclasses.replace(config, schedule=schedule)
    return FirstOrderSolver(problem, update_config, config.apply_warmup(schedule), config.shuffle_seed), config


def build_sgd_update_solver(
    problem: Problem, config: SolverConfig, statistics: FeatureStatistics, is_standardized: bool
) -> FirstOrderSolver:
    """Return the SGD that updates an automatic fit at a given rate or batch size, or on a GPU or a cluster.

    The steps are standardized even if the objective is not, by the ``statistics`` of all rows so far.
    """
    transform = problem.transform
    if not is_standardized:
        transform = transform.with_scaling(*statistics.compute_standardization(transform.fit_intercept))
    # If only the steps are standardized, the L2 decay differs between coefficients, so sparse updates need densities.
    uses_density = needs_density(problem, config) or (problem.targets.is_sparse and not is_standardized)
    density = _compute_density(problem, statistics) if uses_density else None
    update_config = _build_update_config(problem, config, transform, density)
    schedule = config.schedule if callable(config.schedule) else select_update_schedule(problem, update_config)
    if is_standardized:
        return FirstOrderSolver(problem, update_config, schedule, config.shuffle_seed)
    return RecenteredSolver(problem, update_config, schedule, config.shuffle_seed, problem.transform, transform)
