"""Choose an additive model's pairs and strengths, in stages: the single columns first, then rounds of pairs."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from schuss.additive.design import Design
from schuss.additive.pair_scan import Candidate, PairScan
from schuss.additive.strengths import DispersionRule, StrengthEstimator
from schuss.additive.variances import PAIR_SMOOTHNESS, VarianceModel, Variances
from schuss.backends.executor import Executor
from schuss.backends.term_executor import TermExecutor
from schuss.data.blocks import Array
from schuss.formulas.losses import NegativeBinomial
from schuss.problem.objective import Objective
from schuss.problem.problem import CoreCandidates, Problem
from schuss.problem.statistics import create_identity_scaling
from schuss.solvers.newton.core_hessian import MAX_COMPLETE_SIZE

ROUND_PAIR_COUNTS = 12, 12
"""The most pairs that each round adds."""

INITIAL_VARIANCE_FACTOR = 0.5
"""A selected pair starts at this part of the variance that suits it alone, since it overlaps the others."""

NAMED_PAIR_VARIANCE = 0.005

FIRST_STAGE_UPDATES = 3
ROUND_UPDATES = 2
STAGE_EDF_TOL = 0.05

FINAL_EDF_TOL = 1e-3
MAX_FINAL_UPDATES = 40
FINAL_WORK = 2e9
"""Without selected pairs, updates continue to `FINAL_EDF_TOL` for up to about this many multiplications."""

ENTRY_WORK = 50


class SearchState(NamedTuple):
    """The outcome of ``stage_count`` stages. A checkpoint holds the state before a stage, which is then repeated."""

    stage_count: int
    pairs: list[tuple[int, int]]
    variances: Variances
    params: Array
    loss_dispersion: float
    """That of the negative binomial loss, and otherwise 0."""
    is_finished: bool = False

    def to_arrays(self) -> dict[str, Array]:
        scalars = self.stage_count, self.variances.dispersion, self.loss_dispersion, self.is_finished
        return {
            "scalars": np.array(scalars, float),
            "pairs": np.array(self.pairs, np.int64).reshape(-1, 2),
            "own": self.variances.own,
            "smoothness": self.variances.smoothness,
            "shared": self.variances.shared,
            "params": self.params,
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "SearchState":
        stage_count, dispersion, loss_dispersion, is_finished = arrays["scalars"].tolist()
        pairs = [(first, second) for first, second in arrays["pairs"].tolist()]
        variances = Variances(arrays["own"], arrays["smoothness"], arrays["shared"], dispersion)
        return cls(int(stage_count), pairs, variances, arrays["params"], loss_dispersion, bool(is_finished))


@dataclasses.dataclass
class TermSearch:
    """The search on the ``stored`` rows of ``base_problem``, whose columns are those of the first ``design``."""

    stored: Executor
    base_problem: Problem
    design: Design
    named_pairs: list[tuple[int, int]]
    selects_pairs: bool
    rule: DispersionRule
    seed: int
    report: Callable[[float], None]

    def initialize_state(self) -> SearchState:
        """Return the state before the first stage: the null model, with the named pairs."""
        problem = self.base_problem
        null_model = problem.initial_model
        # For least squares, the loss is the dispersion times half the chi-squared statistic. Assume half is explained.
        dispersion = self.rule.minimum if self.rule.is_fixed else max(null_model.loss, self.rule.minimum)
        variances = VarianceModel(self.design, problem.row_count).initialize_variances(dispersion)
        pair_count = len(self.named_pairs)
        variances = variances.append_terms([NAMED_PAIR_VARIANCE] * pair_count, [PAIR_SMOOTHNESS] * pair_count)
        params = np.zeros(problem.shape)
        params[:, -1] = null_model.intercept
        return SearchState(0, self.named_pairs, variances, params, _get_loss_dispersion(problem))

    def build_estimator(self, state: SearchState) -> StrengthEstimator:
        """Return the estimator at ``state``, after extending ``design`` to its pairs."""
        base = self.base_problem
        if new_pairs := state.pairs[len(self.design.pairs) :]:
            self.design = self.design.append_pairs(new_pairs, base.row_count)
        design = self.design
        parameter_count = design.basis.parameter_count
        signs = design.gather_field("is_bounded").astype(float) if design.signs else None
        scaling = create_identity_scaling(parameter_count)
        objective = Objective(base.objective.target_transform, 0.0, 0.0, True, *scaling, signs=signs)
        loss = NegativeBinomial(state.loss_dispersion) if state.loss_dispersion else base.loss
        problem = Problem(TermExecutor(self.stored, design.basis), loss, objective, base.targets)
        if loss is base.loss:
            problem.initial_model = base.initial_model
        if not design.pairs:
            problem.feature_statistics = base.feature_statistics
        problem.core_candidates = CoreCandidates(design.select_core_candidates(), has_sparse_gram=not design.pairs)
        params = np.insert(state.params, [-1] * (parameter_count + 1 - state.params.shape[1]), 0.0, axis=1)
        return StrengthEstimator(problem, design, state.variances, params, self.rule, self.seed)

    def run_stage(self, state: SearchState) -> tuple[SearchState, StrengthEstimator]:
        """Estimate the strengths of the current terms, and select the pairs of the next stage, if there is one."""
        estimator = self.build_estimator(state)
        estimator.run_updates(ROUND_UPDATES if state.stage_count else FIRST_STAGE_UPDATES, STAGE_EDF_TOL, self.report)
        candidates = self._select_pairs(estimator, state.stage_count)
        if not candidates and not state.stage_count:
            estimator.run_updates(self._count_final_updates(estimator), FINAL_EDF_TOL, self.report)
        state = SearchState(
            stage_count=state.stage_count + 1,
            pairs=[*state.pairs, *(candidate.pair for candidate in candidates)],
            variances=estimator.variances.append_terms(
                [INITIAL_VARIANCE_FACTOR * candidate.variance for candidate in candidates],
                [candidate.smoothness for candidate in candidates],
            ),
            params=estimator.params,
            loss_dispersion=_get_loss_dispersion(estimator.problem),
            is_finished=not candidates,
        )
        return state, estimator

    def _select_pairs(self, estimator: StrengthEstimator, round_index: int) -> list[Candidate]:
        """Return the pairs that the round adds."""
        if not self.selects_pairs or round_index == len(ROUND_PAIR_COUNTS):
            return []
        problem = estimator.problem
        point = estimator.iteration.iterate.point
        assert point is not None
        contributions = np.square(point.params[:, :-1]) * problem.feature_statistics.variance
        scan = PairScan(self.design, estimator.model.sum_by_term(contributions), problem.row_count, problem.shape[0])
        dispersion = estimator.variances.dispersion
        candidates = scan.select_candidates(problem.executor, point, dispersion, estimator.residual_fraction)
        return candidates[: ROUND_PAIR_COUNTS[round_index]]

    def _count_final_updates(self, estimator: StrengthEstimator) -> int:
        scaling = estimator.hessian.scaling
        work = scaling.output_count * (
            min(len(estimator.hessian.candidates), MAX_COMPLETE_SIZE) ** 3 + ENTRY_WORK * scaling.entry_count
        )
        return min(max(int(FINAL_WORK / work), 2), MAX_FINAL_UPDATES)


def _get_loss_dispersion(problem: Problem) -> float:
    return problem.loss.dispersion if isinstance(problem.loss, NegativeBinomial) else 0.0
