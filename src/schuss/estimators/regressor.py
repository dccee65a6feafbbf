"""`SGDRegressor`."""

from dataclasses import dataclass
from typing import Self

from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from schuss.data.blocks import Array
from schuss.estimators.base import BaseSGD
from schuss.estimators.input_checks import MatrixLike, VectorLike
from schuss.estimators.parameters import declare_parameter
from schuss.estimators.prediction import compute_scores
from schuss.formulas.links import apply_inverse_link
from schuss.formulas.loss_selection import get_loss_task
from schuss.formulas.losses import Loss
from schuss.options import OPEN_UNIT_INTERVAL, POWER, Constraint

# The default is listed apart. `partial_fit` could not estimate the negative binomial's dispersion.
EXCLUDED_LOSSES = ("squared_error", "negative_binomial")
REGRESSION_LOSSES = [
    name for name in Loss.registry if get_loss_task(name) == "regression" and name not in EXCLUDED_LOSSES
]
CUSTOM_LOSS = Constraint(
    "a schuss.Loss for regression", lambda loss: isinstance(loss, Loss) and not loss.is_classification
)


@dataclass(eq=False, repr=False, kw_only=True)
class SGDRegressor(RegressorMixin, BaseSGD):  # type: ignore[misc]
    """A linear regressor with the interface of scikit-learn's, which by default trains to a certified optimum.

    Its parameters and attributes are those of `sklearn.linear_model.SGDRegressor`, with the changes that
    `schuss.SGDClassifier` lists. Its default schedule is ``"invscaling"``.

    Parameters
    ----------
    loss
        Beyond scikit-learn's: ``"mse"``, ``"quantile"``, ``"poisson"``, ``"gamma"``, ``"tweedie"``, or a `schuss.Loss`.
    quantile, power
        The quantile that the quantile loss predicts, and the variance power of the Tweedie loss.

    Examples
    --------
    >>> from schuss import SGDRegressor
    >>> model = SGDRegressor().fit([[1990], [2000], [2020]], [100_000, 120_000, 160_000])
    >>> model.predict([[2010]]).round()
    array([140000.])
    """

    default_learning_rate = "invscaling"
    default_power_t = 0.25
    passive_aggressive_loss = "epsilon_insensitive"

    loss: str | Loss = declare_parameter("squared_error", CUSTOM_LOSS, *REGRESSION_LOSSES, kw_only=False)
    quantile: float = declare_parameter(0.5, OPEN_UNIT_INTERVAL)
    power: float = declare_parameter(1.5, POWER)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self._link == "log"
        return tags

    def partial_fit(self, X: MatrixLike, y: VectorLike, sample_weight: VectorLike = None) -> Self:
        """Run one epoch on these rows, and return the model."""
        self._check_no_early_stopping()
        return self._partial_fit(X, y, None, sample_weight)

    def predict(self, X: MatrixLike) -> Array:
        """Return each row's prediction."""
        scores = compute_scores(self, X)[:, 0]
        return apply_inverse_link(scores, self._link)

    @property
    def _link(self) -> str:
        loss = Loss.registry.get(self.loss) if isinstance(self.loss, str) else self.loss
        return getattr(loss, "link", "identity")
