"""The quadratic model of the loss in a working set of coordinates, plus the elastic-net penalty.

Coordinate descent in a random order finds the signs. If it then converges slowly, as on correlated columns, conjugate
gradients take a Newton step on the face of the orthant with those signs. Neither forms the Hessian.
"""

from collections.abc import Callable

import numpy as np

from schuss.data.blocks import Array
from schuss.formulas.penalty import Penalty
from schuss.solvers.coordinate.columns import ColumnMatrix, Coordinates, make_sweep_kernel
from schuss.solvers.newton.lasso import take_face_step
from schuss.solvers.newton.linear_algebra import ConjugateGradientProgress, run_conjugate_gradients

MAX_SWEEPS = 100

FULL_SWEEP_INTERVAL = 4
"""The sweeps in between skip the coordinates that stayed at 0."""

MIN_SWEEPS_PER_FACE = 2
MIN_SLOW_RATE = 0.5
MAX_SIGN_CHANGE_FRACTION = 0.01
"""A step on the face follows a few sweeps, if the last shrank the subgradient slowly and changed few signs."""

MAX_CG_ITERATIONS = 12
MIN_CG_REDUCTION = 1e-3

FACE_RIDGE = 1e-5
"""Without this, more coordinates than the rows can determine would send a step far off the face."""


class WorkingSetModel:
    """The model at ``start``, where the loss has ``gradient``.

    ``curvatures`` are the rows' weighted second derivatives or, for the multinomial loss, their weights times their
    ``probabilities``. Both have shape (outputs, rows), and ``probabilities`` is None for any other loss.
    """

    def __init__(
        self,
        matrix: ColumnMatrix,
        coordinates: Coordinates,
        start: Array,
        gradient: Array,
        curvatures: Array,
        probabilities: Array | None,
    ) -> None:
        self.matrix = matrix
        self.coordinates = coordinates
        self.gradient = gradient
        self.curvatures = curvatures
        self.probabilities = probabilities
        variances = curvatures if probabilities is None else curvatures * (1 - probabilities + 1e-15)
        self.diagonal = matrix.sum_products(coordinates, variances, squared=True) + coordinates.l2 + 1e-300
        self.x = start.copy()
        self.score_changes = np.zeros_like(curvatures)
        self.mean_changes = np.zeros(curvatures.shape[1])

    def minimize(self, measure_error: Callable[[Array], float], max_error: float, rng: np.random.Generator) -> Array:
        """Return a point at which ``measure_error`` of the subgradient's magnitudes is about ``max_error`` or less."""
        sweep = make_sweep_kernel(self.matrix.layout, self.probabilities is not None)
        probabilities = self.curvatures if self.probabilities is None else self.probabilities
        model = self.gradient, self.diagonal, self.curvatures, probabilities
        changes = self.score_changes, self.mean_changes
        violations = np.empty(len(self.x))
        previous_norm = np.inf
        sweep_count = 0
        for sweep_index in range(MAX_SWEEPS):
            order = np.arange(len(self.x))
            if sweep_index % FULL_SWEEP_INTERVAL:
                order = np.flatnonzero((self.x != 0) | (violations != 0))
            rng.shuffle(order)
            sign_change_count = sweep(
                self.matrix.matrix, tuple(self.coordinates), order, model, self.x, changes, violations
            )
            sweep_count += 1
            error = measure_error(violations)
            norm = np.sqrt(violations @ (violations / self.diagonal))
            rate = norm / previous_norm
            # The violations are those before each update, so they lag by a sweep.
            if not error * (min(rate, 1) if sweep_count > 1 else 1) > max_error:
                break
            previous_norm = norm
            has_stable_signs = sign_change_count <= MAX_SIGN_CHANGE_FRACTION * np.count_nonzero(self.x)
            if sweep_count >= MIN_SWEEPS_PER_FACE and rate > MIN_SLOW_RATE and has_stable_signs:
                self._step_on_face(max(MIN_CG_REDUCTION, (max_error / error) ** 2 / 4))
                previous_norm = np.inf
                sweep_count = 0
        return self.x

    def _multiply_scores(self, face: Coordinates, score_changes: Array) -> Array:
        """Return the change of the loss's gradient in ``face`` for ``score_changes``."""
        if self.probabilities is not None:
            score_changes = score_changes - np.einsum("ki,ki->i", self.probabilities, score_changes)
        return self.matrix.sum_products(face, self.curvatures * score_changes)

    def _step_on_face(self, reduction: float) -> None:
        """Take a Newton step in the non-zero coordinates, which multiplies the squared gradient by ``reduction``."""
        indices = np.flatnonzero((self.x != 0) | (self.coordinates.l1 == 0))
        face = self.coordinates.select(indices)
        x = self.x[indices]
        diagonal = self.diagonal[indices]

        def multiply(vector: Array) -> Array:
            score_changes = self.matrix.add_scores(face, vector, np.zeros_like(self.curvatures))
            product: Array = self._multiply_scores(face, score_changes) + face.l2 * vector
            return product

        gradient = self.gradient[indices] + face.l2 * x + self._multiply_scores(face, self.score_changes)
        face_gradient = gradient + face.l1 * np.sign(x)
        max_residual = reduction * float(face_gradient @ (face_gradient / diagonal))

        def should_stop(progress: ConjugateGradientProgress) -> bool:
            return progress.squared_residual <= max_residual

        ridge = FACE_RIDGE * diagonal
        step, _ = run_conjugate_gradients(
            lambda vector: multiply(vector) + ridge * vector,
            lambda vector: vector / diagonal,
            face_gradient,
            should_stop,
            MAX_CG_ITERATIONS,
        )
        new_x = take_face_step(multiply, Penalty(face.l1, face.l2), x, gradient, np.sign(x), step).x
        self.x[indices] = new_x
        self.matrix.add_scores(face, new_x - x, self.score_changes)
        if self.probabilities is not None:
            np.einsum("ki,ki->i", self.probabilities, self.score_changes, out=self.mean_changes)
