"""The result of training: the coefficients, the outcome of the run, and the state that an update continues from."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from schuss.backends.summaries import ColumnSummary
from schuss.data.blocks import Array
from schuss.formulas.links import ModelLink
from schuss.formulas.losses import Loss, NegativeBinomial
from schuss.pickling import Reduction, reduce_to_bytes
from schuss.problem.objective import Objective
from schuss.problem.statistics import FeatureStatistics
from schuss.solvers.config import SolverConfig, is_serializable
from schuss.solvers.convergence import StopReason
from schuss.solvers.state import TrainingState
from schuss.training.curvature import CurvatureSummary

if TYPE_CHECKING:
    from schuss.additive.result import AdditiveFit
    from schuss.inference.result import Inference
    from schuss.network.result import Network


@dataclass(frozen=True, eq=False)
class FitResult:
    """A fitted linear model, apart from its encoder. `schuss.training.serialization.fit_record` saves it."""

    coef: Array
    """Of shape (outputs, features), in user units."""
    intercept: Array
    """Of shape (outputs,), in user units."""
    loss: Loss | None
    """None for a user's own loss after loading."""
    loss_name: str
    link: ModelLink
    row_count: int
    """The training rows, including those of earlier calls."""
    objective: float
    mean_loss: float
    """The objective without its penalty, in the units of the target after any ``target_transform``."""
    explained: float | None
    """``1 - mean_loss / null_loss``. None after an update, as is ``null_loss``; ``null_intercept`` is kept."""
    options: dict[str, str | bool]
    """The canonical string of each option that an update may not change, except that ``standardize`` is a bool."""
    objective_spec: Objective
    config: SolverConfig
    state: TrainingState
    column_summary: ColumnSummary | None = None
    """The moments of the features over all rows so far, if the solver computed them."""
    path: dict[str, Array] | None = None
    rounds: int | None = None
    null_loss: float | None = None
    null_intercept: list[float] | None = None
    curvature: CurvatureSummary | None = None
    """The Hessian summary of all rows so far, for a proximal update."""
    estimated_options: tuple[str, ...] = ()
    """Those of "alpha" and "dispersion" that were estimated by maximizing a likelihood."""
    progressive_metrics: dict[str, float] | None = None
    """The previous model's metrics on the rows of the last update."""
    network: "Network | None" = None
    """An MLP's layers, which then give the scores: ``coef`` has no columns, and ``intercept`` is 0."""
    additive: "AdditiveFit | None" = None
    """The terms of an additive model. Only ``coef`` is then in the encoder's features; the rest is in its basis."""
    inference: "Inference | None" = None
    """The covariance, under the option ``covariance``. `schuss.model.serialization` saves it."""

    @property
    def solver(self) -> str:
        return self.state.solver

    @property
    def epochs(self) -> int:
        return self.state.epoch

    @property
    def converged(self) -> bool:
        return self.state.converged

    @property
    def stop_code(self) -> StopReason | None:
        return self.state.stop_code

    @property
    def stop_reason(self) -> str:
        return self.state.stop_reason

    @property
    def gap(self) -> float | None:
        return self.state.gap

    @property
    def certificate(self) -> str | None:
        return self.state.certificate

    @property
    def alpha(self) -> float:
        return self.objective_spec.alpha

    @property
    def dispersion(self) -> float | None:
        return self.loss.dispersion if isinstance(self.loss, NegativeBinomial) else None

    @property
    def l1_ratio(self) -> float:
        return self.objective_spec.l1_ratio

    @property
    def feature_scales(self) -> Array | None:
        """The scale of each feature under ``standardize=True``, or None if no pass computed the moments."""
        if self.additive is not None:
            return None
        if self.options["standardize"]:
            return self.objective_spec.scale
        if self.column_summary is None:
            return None
        _, scale = FeatureStatistics(self.column_summary).compute_standardization(fit_intercept=True)
        return scale

    @property
    def effects(self) -> Array:
        """The coefficients times `feature_scales`, or the bare coefficients if those are unknown."""
        scales = self.feature_scales
        effects: Array = self.coef if scales is None else self.coef * scales
        return effects

    @cached_property
    def history(self) -> dict[str, Array]:
        return self.state.history.to_columns()

    def __reduce__(self) -> Reduction:
        """Pickle what a model file holds: no cached property, and no formula of the user's, which may be a lambda."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["loss"] = self.loss if is_serializable(self.loss) else None
        fields["config"] = self.config.drop_user_formulas()
        fields["objective_spec"] = dataclasses.replace(self.objective_spec)
        return reduce_to_bytes(FitResult, *fields.values())
