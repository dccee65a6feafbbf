"""`AdditiveRegressor` and `AdditiveClassifier`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from sklearn.utils import _safe_indexing

from schuss.data.blocks import Array
from schuss.estimators.input_checks import MatrixLike
from schuss.estimators.parameters import Options
from schuss.estimators.table_base import BaseTableClassifier, BaseTableEstimator, BaseTableRegressor
from schuss.model.model import Model

MAX_REPEATED_ROWS = 10_000
"""Up to this total, frequency weights are applied by repeating rows, so that they decide the knots and pairs too."""


@dataclass(eq=False, repr=False, kw_only=True)
class BaseAdditive(BaseTableEstimator):
    """The parameters of both additive estimators, which are the options of `schuss.train` of the same names."""

    family: ClassVar[str] = "additive"

    interactions: str | Sequence[str] | None = "auto"
    linear_features: Sequence[str] | None = None
    monotonic: Mapping[str, str] | None = None
    categorical: Sequence[str] | None = None
    tol: float | str = "auto"
    weight_type: str = "auto"

    def _train_model(self, X: MatrixLike, y: Array, options: Options) -> Model:
        weight = options.get("weight")
        if weight is not None and self.weight_type in ("auto", "frequency") and not (weight % 1).any():
            if weight.sum() > MAX_REPEATED_ROWS:
                options["weight_type"] = "frequency"
            else:
                row_indices = np.arange(len(y)).repeat(options.pop("weight").astype(np.intp))
                X = _safe_indexing(X, row_indices)
                y = y[row_indices]
        return super()._train_model(X, y, options)


@dataclass(eq=False, repr=False, kw_only=True)
class AdditiveRegressor(BaseAdditive, BaseTableRegressor):
    """A regressor that sums a curve for each number, an effect for each category, and a surface for some pairs.

    It takes a data frame with categories, dates, text and missing values, or an array, whose columns are named ``x0``,
    ``x1`` and so on. The fitted `schuss.Model`, with its `plot_terms` and `explain_predictions`, is ``model_``.

    Parameters
    ----------
    loss, quantile, power, epsilon
        A regression loss of `schuss.train`, such as ``"poisson"`` or ``"quantile"``, and its parameter.
    interactions
        ``"auto"`` to find pairs, None for none, or names such as ``["age:region"]``.
    linear_features, monotonic, categorical, tol
        As for `schuss.train`.
    weight_type
        With ``"auto"``, a ``sample_weight`` of whole numbers counts repeated rows, as scikit-learn specifies, and any
        other is ``"precision"``. Set that for rows that are group means, weighted by the groups' sizes.
    random_state, n_jobs
        The seed, by default 0, and the number of threads, by default all cores.

    Examples
    --------
    >>> import numpy as np
    >>> from schuss import AdditiveRegressor
    >>> x = np.linspace(-3, 3, 400)
    >>> AdditiveRegressor().fit(x[:, None], x**2).predict([[2.0]]).round()
    array([4.])
    """

    quantile: float = 0.5
    power: float = 1.5
    epsilon: float | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class AdditiveClassifier(BaseAdditive, BaseTableClassifier):
    """A classifier whose log odds are a sum of terms, as the predictions of `schuss.AdditiveRegressor` are.

    It has the regressor's parameters, except those of the loss, which is the log loss. The class labels of ``model_``
    are indices into ``classes_``.

    Parameters
    ----------
    class_weight
        A weight for each class, or ``"balanced"``.

    Examples
    --------
    >>> import numpy as np
    >>> from schuss import AdditiveClassifier
    >>> x = np.linspace(-3, 3, 400)
    >>> AdditiveClassifier().fit(x[:, None], np.where(abs(x) < 1, "in", "out")).predict([[0.0], [2.0]]).tolist()
    ['in', 'out']
    """
