"""The parameters that a run starts from."""

from typing import Any

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option
from schuss.problem.problem import Problem
from schuss.solvers.config import SolverConfig


def initialize_parameters(problem: Problem, initial: object, config: SolverConfig) -> Array:
    """Return the centered parameters for the option ``initial``.

    The default is the best constant model for the automatic solver, and for an automatic rate under a log link.
    Otherwise it is zero, as in the textbook algorithms.
    """
    params = np.zeros(problem.shape)
    if initial is None:
        if config.optimizer is None or (config.schedule == "auto" and problem.loss.link == "log"):
            params[:, -1] = problem.initial_model.intercept
        return params
    if isinstance(initial, str):
        if initial == "random":
            noise = np.random.default_rng(config.seed).standard_normal(params.shape)
            params += problem.transform.from_standardized(noise) / params.shape[1] ** 0.5
        return params
    params = _convert_initial_model(problem, initial)
    if not np.isfinite(params).all():
        raise OptionError(f"{format_option('initial')} must hold finite numbers, not NaN or infinity.")
    masked_params: Array = params * problem.transform.free_mask
    return masked_params


def _convert_initial_model(problem: Problem, initial: Any) -> Array:
    """Return the centered parameters of a model or a pair ``(coef, intercept)``, which are in user units."""
    output_count, parameter_count = problem.shape
    matrix_shape = (output_count, parameter_count - 1)
    expected_shape = (parameter_count - 1,) if output_count == 1 else matrix_shape
    try:
        coef, intercept = (initial.coef, initial.intercept) if hasattr(initial, "coef") else initial
        coef = np.asarray(coef, dtype=float)
        intercept = np.broadcast_to(np.asarray(intercept, dtype=float), output_count)
        is_valid = coef.shape in (matrix_shape, expected_shape)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise OptionError(
            f"{format_option('initial')} must be a model or (coef, intercept), with coef of shape {expected_shape}."
        )
    return problem.transform.from_user_units(coef.reshape(matrix_shape), intercept)
