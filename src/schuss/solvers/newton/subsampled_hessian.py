"""The Hessian strategy of subsampled Newton, with non-uniform sampling. It serves every loss, penalty and executor.

Each step has the exact gradient, and the Hessian ``H = sum_i (c_i / p_i) x_i x_i'`` of a fresh sample. ``c_i`` is a
row's weighted second derivative, and its probability ``p_i`` grows with ``c_i`` times its squared norm, so that rare
levels and outliers are not missed. A small Hessian is formed and factored; a large one is left matrix-free.

References
----------
P. Xu, J. Yang, F. Roosta-Khorasani, C. Re and M. W. Mahoney. Sub-sampled Newton methods with non-uniform sampling.
Advances in Neural Information Processing Systems 29, 2016.
"""

import math

import numpy as np

from schuss.backends.queries import HessianSample, Subsample
from schuss.data.blocks import Array
from schuss.problem.problem import Problem
from schuss.solvers.newton.cholesky_model import CholeskyModel
from schuss.solvers.newton.hessian import SUBSAMPLE_GROWTH, HessianStrategy, QuadraticModel, build_stage_subsample
from schuss.solvers.newton.local_objective import ROW_COST, HessianSampling, Iterate, LocalObjective, ProblemScaling
from schuss.solvers.newton.matrix_free_model import (
    HessianSketch,
    MatrixFreeModel,
    Preconditioner,
    build_preconditioner,
    build_sketch,
    grow_active_set,
)
from schuss.solvers.newton.sampled_model import SampledModel
from schuss.solvers.newton.state import SubsampledNewtonState

ROWS_PER_VARIABLE = 12
"""A Hessian from this many rows for each variable leaves about a tenth of the gap after a step."""

MIN_SAMPLE_SIZE = 4000
MIN_STAGE_SIZE = 1000

STAGE_DIVISOR = 1.5
"""Makes the last warm-up stage about a tenth of the rows."""

MIN_DECREASE_RATIO = 0.7
"""The sample doubles after a step that achieves less than this fraction of its predicted decrease."""

MAX_EXACT_HESSIAN_WORK = 4e6
"""Up to this many products, the Hessian of all rows costs no more than drawing a sample, and saves steps."""

MIN_ROUND_WORK = 1e6
"""A subsample of fewer products takes far less time than the round trip to a cluster."""

MAX_CHEAP_WIDTH = 150
"""Beyond this many entries in a row, forming a Hessian costs more than the products that it saves."""

MAX_NONSMOOTH_EXPLICIT_SIZE = 1000
MAX_WORKING_SET_SIZE = 1500

MIN_BLOCK_DENSITY = 0.003
"""Columns with a higher density overlap enough to be preconditioned together."""

MAX_BLOCK_ENTRIES = 2e7

SLOW_PRODUCT_COUNT = 200
"""A model that takes this many products doubles the preconditioner's blocks."""


class SubsampledHessian(HessianStrategy):
    """Draws the samples, and chooses between `CholeskyModel` and `MatrixFreeModel` at each iterate.

    A ``cold`` start begins with more smoothing.
    """

    name = "stochastic Newton"
    retains_damping = True
    first_epoch_step_count = 0

    state: SubsampledNewtonState

    def __init__(self, problem: Problem, seed: int, *, cold: bool) -> None:
        self.problem = problem
        self.scaling = scaling = ProblemScaling(problem)
        self.seed = seed
        self._rows_read = 0.0
        hessian_work = (scaling.entries_per_row**2 + 100) * problem.row_count * scaling.output_count
        self.uses_all_rows = scaling.is_tiny or hessian_work <= MAX_EXACT_HESSIAN_WORK
        # Beyond the size that accuracy needs, a sample may grow while its Hessian costs a small part of a pass.
        affordable_size = problem.row_count * min(0.05, 2 * problem.row_count / max(scaling.entry_count, 1))
        self.initial_sample_size = max(MIN_SAMPLE_SIZE, affordable_size, ROWS_PER_VARIABLE * scaling.variable_count)
        # The largest matrix whose factorization costs no more than a few passes.
        self.max_factor_size = int(min(max((100 * scaling.entry_count) ** (1 / 3), 400), 1500))
        self.max_block_size = int(math.sqrt(MAX_BLOCK_ENTRIES / scaling.output_count))
        common_column_count = int(np.count_nonzero(problem.feature_statistics.density > MIN_BLOCK_DENSITY))
        self.state = SubsampledNewtonState(
            smoothing=problem.initial_model.loss * (0.5 if cold else 0.01),
            sample_size=self.initial_sample_size,
            block_size=min(self.max_factor_size, self.max_block_size, max(common_column_count, 50)),
        )
        self._preconditioner: Preconditioner | None = None

    @property
    def rows_read(self) -> float:
        return self._rows_read

    def count_warm_up_stages(self) -> int:
        if self.uses_all_rows:
            return 0
        scaling = self.scaling
        width = len(scaling.free_columns)
        min_size = max(MIN_STAGE_SIZE, 2 * min(width, MIN_STAGE_SIZE), 4 * width / max(scaling.entries_per_row, 1e-9))
        if self.problem.executor.round_count is not None:
            min_size = max(min_size, MIN_ROUND_WORK / (scaling.entries_per_row + ROW_COST) / scaling.output_count)
        return max(0, int(math.log(self.problem.row_count / STAGE_DIVISOR / min_size, SUBSAMPLE_GROWTH)))

    def begin_stage(self, stage: int) -> Subsample | None:
        subsample = build_stage_subsample(self.seed, stage, STAGE_DIVISOR)
        self.state.product_count = math.inf
        self.state.sample_size = self.initial_sample_size
        if subsample is not None:
            self.state.sample_size = max(self.initial_sample_size * math.sqrt(subsample.fraction), MIN_STAGE_SIZE)
        return subsample

    def evaluate_at(self, objective: LocalObjective, params: Array) -> Iterate:
        self._rows_read += objective.row_count
        if self.problem.executor.is_resident or not self.forms_full_hessian(objective):
            return objective.evaluate_at(params)
        # A second query would read the rows from disk again, or be another round trip.
        return objective.evaluate_at(params, self._get_sampling(objective))

    def forms_full_hessian(self, objective: LocalObjective) -> bool:
        """Return whether the Hessian in all free columns is small enough to form."""
        scaling = self.scaling
        has_l1 = objective.penalty.has_l1
        if objective.is_smoothed and scaling.is_small and not has_l1:
            # Few rows have any curvature, and they change at every step, so no preconditioner stays valid.
            return scaling.variable_count <= MAX_NONSMOOTH_EXPLICIT_SIZE
        is_wide = scaling.entries_per_row * scaling.output_count > MAX_CHEAP_WIDTH
        prefers_products = is_wide and self.problem.executor.is_resident and not scaling.is_tiny
        return scaling.variable_count <= (MAX_CHEAP_WIDTH if has_l1 or prefers_products else self.max_factor_size)

    def _get_sampling(self, objective: LocalObjective, sample_size: float | None = None) -> HessianSampling:
        """Return the next model's sampling. ``sample_size`` overrides the current one."""
        seed = self.seed * 2**20 + self.state.model_count
        if sample_size is None and self.uses_all_rows:
            return HessianSampling(seed, None)
        fraction = (sample_size or self.state.sample_size) / objective.row_count
        # Even above 1, a sample omits the rows of little importance, which every product would otherwise read.
        max_fraction = 0.7 if self.forms_full_hessian(objective) else 50
        return HessianSampling(seed, fraction if fraction <= max_fraction else None)

    def _build_sample(
        self, objective: LocalObjective, iterate: Iterate, sample_size: float | None = None
    ) -> HessianSample:
        """Return the query for the next model's Hessian."""
        assert iterate.point is not None
        return self.scaling.build_sample(iterate.point, self._get_sampling(objective, sample_size))

    def build_model(self, objective: LocalObjective, iterate: Iterate) -> SampledModel:
        scaling = self.scaling
        if self.forms_full_hessian(objective):
            return CholeskyModel(objective, iterate, self._build_sample(objective, iterate), scaling.free_columns)
        columns = self._select_working_set(objective, iterate) if objective.penalty.is_nonsmooth else None
        if columns is None:
            return self._build_matrix_free_model(objective, iterate)
        sample_size = None
        if not scaling.is_tiny:
            # Only the working set's variables need rows.
            sample_size = (
                self.state.sample_size * scaling.output_count * (len(columns) + 1) * 4 / scaling.variable_count
            )
            sample_size = min(max(MIN_SAMPLE_SIZE, sample_size), self.state.sample_size)
        return CholeskyModel(objective, iterate, self._build_sample(objective, iterate, sample_size), columns)

    def _select_working_set(self, objective: LocalObjective, iterate: Iterate) -> Array | None:
        """Return the columns that may be non-zero after the step, or None if they are too many to factor."""
        scaling = self.scaling
        columns = scaling.free_columns
        penalty = objective.penalty
        descent_rates = np.abs(penalty.project(-iterate.gradient)).max(axis=0)
        # Columns just below the threshold count too, since the step itself may push them over it.
        violations = np.maximum(descent_rates - 0.9 * penalty.l1, 0)[columns]
        scores = violations**2 / (scaling.reference_diagonal + penalty.l2)[columns]
        mask = grow_active_set((iterate.params.any(axis=0) | ~penalty.nonsmooth_mask)[columns], scores)
        variable_count = scaling.output_count * (np.count_nonzero(mask) + 1)
        return columns[mask] if variable_count <= max(MAX_WORKING_SET_SIZE, self.max_factor_size) else None

    def _build_matrix_free_model(self, objective: LocalObjective, iterate: Iterate) -> MatrixFreeModel:
        """Return that model. The preconditioner is rebuilt once its products have cost as much as it does."""
        state = self.state
        sample = self._build_sample(objective, iterate)
        block_size = min(state.block_size, len(self.scaling.free_columns))
        product_work = min(state.sample_size / 4, objective.row_count) * (self.scaling.entries_per_row + 10)
        if state.product_count > 10 + 1.5 * block_size**3 / product_work or (sketch := self._get_sketch()) is None:
            sketch = build_sketch(objective, sample, block_size, state.damping)
            state.sketch_matrices, state.sketch_indices, state.sketch_diagonal = sketch
            state.product_count = 0
            self._preconditioner = None
        if self._preconditioner is None and not objective.penalty.is_nonsmooth:
            free_mask = np.broadcast_to(self.scaling.free_mask, iterate.params.shape)
            self._preconditioner = build_preconditioner(self.problem.executor.xp, sketch, free_mask)
        return MatrixFreeModel(objective, iterate, sample, sketch, self._preconditioner)

    def _get_sketch(self) -> HessianSketch | None:
        """Return the sketch in the state, if a matrix-free model has been built."""
        state = self.state
        if state.sketch_matrices is None or state.sketch_indices is None or state.sketch_diagonal is None:
            return None
        return HessianSketch(state.sketch_matrices, state.sketch_indices, state.sketch_diagonal)

    def record_model(self, model: QuadraticModel) -> None:
        assert isinstance(model, SampledModel)
        state = self.state
        state.product_count += model.product_count
        if model.product_count >= SLOW_PRODUCT_COUNT:
            state.block_size = min(2 * state.block_size, self.max_block_size)
            state.product_count = math.inf

    def record_step(self, objective: LocalObjective, actual_decrease: float, predicted_decrease: float) -> None:
        if actual_decrease < MIN_DECREASE_RATIO * predicted_decrease and objective.subsample is None:
            self.state.sample_size = min(2 * self.state.sample_size, 100 * self.problem.row_count)

    def get_min_progress(self, iterate: Iterate) -> float | None:
        # Near a perfect fit, conjugate gradients can spend minutes on digits that no prediction shows.
        is_nearly_perfect = iterate.unsmoothed_value < 1e-8 * self.problem.initial_model.loss
        return 0.2 if is_nearly_perfect and self.state.sketch_matrices is not None else None
