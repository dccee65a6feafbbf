"""The Newton solver's state between iterations, and what a checkpoint saves of it."""

import math
from dataclasses import dataclass
from typing import ClassVar

from schuss.data.blocks import Array
from schuss.solvers.state import SolverState


@dataclass
class NewtonState:
    """The variables of `NewtonIteration`, which a Hessian strategy may read.

    Attributes
    ----------
    params, trial_params, predicted_decrease
        The pending step, if there is one, in local coordinates.
    damping
        The multiple of the reference diagonal that is added to the Hessian.
    smoothing
        The width to which a non-smooth loss is smoothed.
    model_count
        The number of quadratic models built so far.
    step_count
        The number of steps on the current rows: those of a warm-up stage, or all of them.
    stalled_step_count
        The number of consecutive steps that made no progress.
    failed_certificate_count
        The number of iterates that looked converged and could not be certified.
    step_size
        The line search's result for the last step.
    model_decrease, previous_model_decrease
        The decreases that the models at this iterate and the one before predicted, before any refinement.
    """

    params: Array | None = None
    trial_params: Array | None = None
    predicted_decrease: float = math.inf
    damping: float = 0.0
    smoothing: float = 0.0
    model_count: int = 0
    step_count: int = 0
    stalled_step_count: int = 0
    failed_certificate_count: int = 0
    step_size: float = 1.0
    model_decrease: float = math.inf
    previous_model_decrease: float = math.inf

    def reset_progress(self) -> None:
        """Forget the steps on another objective."""
        self.trial_params = None
        self.step_count = 0
        self.stalled_step_count = 0
        self.failed_certificate_count = 0
        self.step_size = 1.0
        self.model_decrease = math.inf


@dataclass
class SubsampledNewtonState(NewtonState, SolverState):
    """All that subsampled Newton needs to resume.

    Attributes
    ----------
    sample_size
        The number of rows of average importance in a Hessian sample.
    block_size
        The number of columns in the preconditioner's dense blocks.
    product_count
        The number of Hessian-vector products since the preconditioner was built. Infinity forces a new one.
    sketch_matrices, sketch_indices, sketch_diagonal
        The fields of the preconditioner's `HessianSketch`.
    """

    tag = "subsampled_newton"
    format_1_keys: ClassVar = {
        "target": "trial_params",
        "here": "params",
        "pace.decrease": "predicted_decrease",
        "pace.damping": "damping",
        "pace.smoothing": "smoothing",
        "pace.draws": "model_count",
        "pace.idle": "stalled_step_count",
        "pace.sample_rows": "sample_size",
        "pace.block_columns": "block_size",
        "pace.products_paid": "product_count",
        "matrices": "sketch_matrices",
        "places": "sketch_indices",
        "diagonal": "sketch_diagonal",
    }

    sample_size: float = 0.0
    block_size: int = 0
    product_count: float = math.inf
    sketch_matrices: Array | None = None
    sketch_indices: Array | None = None
    sketch_diagonal: Array | None = None


@dataclass
class ReplayState(SolverState):
    """The start of an exact Newton run. Repeating its few epochs is cheaper than saving a curvature for each row."""

    tag = "exact_newton"
    format_1_keys: ClassVar = {"start": "initial_params"}

    initial_params: Array
