"""The Hessian strategy for very many columns, most of which their L2 penalty dominates, as in an additive model.

The core is those of `Problem.core_candidates` whose curvature most exceeds their penalty. The Hessian in the core and a
diagonal elsewhere precondition conjugate gradients, and also give the posterior variances.
"""

import math
from typing import NamedTuple

import numpy as np

from schuss.backends.queries import HessianSample
from schuss.backends.sampled_hessian import sketch_hessian
from schuss.data.blocks import Array
from schuss.problem.problem import Problem
from schuss.solvers.newton.cholesky_model import CholeskyModel
from schuss.solvers.newton.local_objective import HessianSampling, Iterate, LocalObjective
from schuss.solvers.newton.matrix_free_model import HessianSketch, MatrixFreeModel
from schuss.solvers.newton.sampled_model import SampledModel
from schuss.solvers.newton.subsampled_hessian import SubsampledHessian

MIN_SAMPLE_SIZE = 5000
MIN_COMPLETE_SAMPLE_SIZE = 30_000
ROWS_PER_DEGREE_OF_FREEDOM = 12
MIN_SAMPLE_FRACTION = 0.03

MAX_SAMPLE_FRACTION = 0.5
"""A larger sample saves less than drawing it costs."""

MAX_COMPLETE_SIZE = 1300
"""Up to this many candidates for one output are all in the core, and its Hessian is that of the current iterate."""

COMPLETE_SKETCH_WORK = 4e8
"""The Hessian of a complete core reads the whole sample, or as many rows as take this many products."""

DENSE_SPEEDUP = 20

MIN_CURVATURE_RATIO = 1.0
"""Otherwise a column of the core has at least this ratio of curvature to penalty."""

FACTOR_WORK_PER_ENTRY = 200
MIN_CORE_SIZE = 400
ROWS_PER_CORE_COLUMN = 6

MAX_STALE_CHANGE = 0.1
"""The Hessian of a partial core is renewed once the mean loss has changed by this fraction."""

JITTERS = 1e-12, 1e-8, 1e-6, 1e-4, 1e-2, 1.0
"""The multiples of its own diagonal that are added to a matrix, until it can be factored."""


class CachedSketch(NamedTuple):
    """A sketch, the sample that it is of, and the mean loss at its iterate."""

    sketch: HessianSketch
    key: object
    loss: float


class CoreFactor:
    """For each output, the upper Cholesky factor of a sketch plus ``added_diagonal``, in the parameters of ``mask``."""

    def __init__(self, sketch: HessianSketch, added_diagonal: Array, mask: Array | None = None) -> None:
        from scipy.linalg import lapack

        self.indices: list[Array] = []
        self.factors: list[Array] = []
        for output, matrix in enumerate(sketch.matrices):
            indices = sketch.indices
            if mask is not None:
                is_selected = mask[output, indices]
                indices = indices[is_selected]
                matrix = matrix[is_selected][:, is_selected]
            diagonal = matrix.diagonal() + added_diagonal[indices] + 1e-300
            for jitter in JITTERS:
                regularized = matrix.copy()
                np.fill_diagonal(regularized, diagonal * (1 + jitter))
                factor, status = lapack.dpotrf(regularized.T, overwrite_a=True)
                if not status:
                    break
            self.indices.append(indices)
            self.factors.append(factor)
        self._substitute = lapack.dtrtrs

    def solve(self, vector: Array, diagonal: Array) -> Array:
        solution: Array = vector / diagonal
        for output, (indices, factor) in enumerate(zip(self.indices, self.factors, strict=True)):
            intermediate, _ = self._substitute(factor, vector[output, indices], trans=1)
            solution[output, indices], _ = self._substitute(factor, intermediate)
        return solution


class CoreHessian(SubsampledHessian):
    """Sizes the sample by the effective degrees of freedom, and keeps the sketch of the core and its factor."""

    def __init__(self, problem: Problem, seed: int, *, cold: bool) -> None:
        super().__init__(problem, seed, cold=cold)
        assert problem.core_candidates is not None
        scaling = self.scaling
        self.core = core = problem.core_candidates
        self.candidates = core.columns[scaling.free_mask[core.columns]]
        max_size = MAX_COMPLETE_SIZE / scaling.output_count ** (1 / 3) if core.has_sparse_gram else MIN_CORE_SIZE
        self.is_complete = len(self.candidates) <= max_size
        self.row_work = (
            scaling.entries_per_row**2 if core.has_sparse_gram else len(self.candidates) ** 2 / DENSE_SPEEDUP
        )
        diagonal = scaling.reference_diagonal
        edf = scaling.output_count * float((diagonal / (diagonal + problem.penalty.l2 + 1e-300)).sum())
        min_size = MIN_COMPLETE_SAMPLE_SIZE if self.is_complete else MIN_SAMPLE_SIZE
        sample_size = max(min_size, ROWS_PER_DEGREE_OF_FREEDOM * edf, MIN_SAMPLE_FRACTION * problem.row_count)
        self.state.sample_size = self.initial_sample_size = sample_size
        self._factor: tuple[HessianSketch, Array, CoreFactor] | None = None

    def count_warm_up_stages(self) -> int:
        return 0

    def forms_full_hessian(self, objective: LocalObjective) -> bool:
        return False

    def evaluate_at(self, objective: LocalObjective, params: Array) -> Iterate:
        if self.problem.executor.is_resident:
            return super().evaluate_at(objective, params)
        self._rows_read += objective.row_count
        return objective.evaluate_at(params, self._get_sampling(objective), forms_hessian=False)

    def _get_sampling(self, objective: LocalObjective, sample_size: float | None = None) -> HessianSampling:
        fraction = self.state.sample_size / objective.row_count
        seed = self.seed * 2**20 + self.state.model_count
        return HessianSampling(seed, fraction if fraction <= MAX_SAMPLE_FRACTION else None)

    def _select_core(self, objective: LocalObjective, sample: HessianSample) -> tuple[Array, float]:
        """Return the core's columns, and the number of rows from which to form its Hessian, or inf for the sample."""
        scaling = self.scaling
        sample_size = self.problem.row_count * (sample.fraction or 1.0)
        columns = self.candidates
        if self.is_complete:
            row_count = max(COMPLETE_SKETCH_WORK / (self.row_work + 1), 2 * ROWS_PER_CORE_COLUMN * len(columns))
        else:
            ratios = scaling.reference_diagonal[columns] / (objective.penalty.l2[columns] + 1e-300)
            size = max((FACTOR_WORK_PER_ENTRY * scaling.entries_per_row * sample_size) ** (1 / 3), MIN_CORE_SIZE)
            size = min(size, MAX_COMPLETE_SIZE, np.count_nonzero(ratios > MIN_CURVATURE_RATIO))
            columns = np.sort(columns[np.argsort(-ratios, kind="stable")[: int(size)]])
            row_count = ROWS_PER_CORE_COLUMN * max(len(columns), MIN_CORE_SIZE)
        return columns, math.inf if row_count >= sample_size else row_count

    def get_sketch(self, objective: LocalObjective, iterate: Iterate) -> HessianSketch:
        """Return the Hessian of the mean loss alone, in the core and on the diagonal. Do not modify it."""
        problem = self.problem
        sample = self._build_sample(objective, iterate)
        is_constant = problem.is_least_squares and sample.fraction is None and self.is_complete
        key = None if is_constant else (sample.point.cache_key, sample.seed, sample.fraction)
        loss = iterate.value - objective.penalty.compute_value(iterate.params)
        cached: CachedSketch | None = self.core.sketch
        if cached is not None:
            is_recent = abs(loss - cached.loss) <= MAX_STALE_CHANGE * loss
            if key == cached.key or (is_recent and not self.is_complete and not objective.is_smoothed):
                return cached.sketch
        columns, row_count = self._select_core(objective, sample)
        matrices, diagonal = problem.executor.map_reduce(sketch_hessian, sample, columns, row_count / problem.row_count)
        indices = np.append(columns, problem.shape[1] - 1)
        sketch = HessianSketch(matrices / problem.total_weight, indices, np.maximum(diagonal / problem.total_weight, 0))
        self.core.sketch = CachedSketch(sketch, key, loss)
        return sketch

    def get_factor(self, sketch: HessianSketch, added_diagonal: Array) -> CoreFactor:
        """Return the factor of ``sketch`` plus ``added_diagonal``."""
        if self._factor is None or self._factor[0] is not sketch or not np.array_equal(self._factor[1], added_diagonal):
            self._factor = sketch, added_diagonal, CoreFactor(sketch, added_diagonal)
        return self._factor[2]

    def build_model(self, objective: LocalObjective, iterate: Iterate) -> SampledModel:
        scaling = self.scaling
        sample = self._build_sample(objective, iterate)
        added_diagonal = objective.compute_added_diagonal(self.state.damping)
        if not objective.penalty.is_nonsmooth:
            sketch = self.get_sketch(objective, iterate)
            return MatrixFreeModel(objective, iterate, sample, sketch, self.get_factor(sketch, added_diagonal))
        if self.is_complete and len(self.candidates) == len(scaling.free_columns):
            return CholeskyModel(objective, iterate, sample, self.candidates)
        sketch = self.get_sketch(objective, iterate)
        sketch = sketch._replace(matrices=sketch.matrices + np.diag(added_diagonal[sketch.indices]))
        return MatrixFreeModel(objective, iterate, sample, sketch, None)
