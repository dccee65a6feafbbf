"""`MLPRegressor` and `MLPClassifier`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.utils import Tags, assert_all_finite, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from schuss.data.blocks import Array
from schuss.errors import DataError, OptionError
from schuss.estimators.input_checks import MatrixLike, VectorLike
from schuss.estimators.mlp_parameters import MLPParameters, requires_early_stopping, translate_parameters
from schuss.estimators.parameters import Options
from schuss.estimators.table_base import BaseTableClassifier, BaseTableEstimator, BaseTableRegressor
from schuss.features.targets import as_weights
from schuss.model.model import Model
from schuss.network.architecture import Layer
from schuss.network.defaults import MIN_VALIDATED_ROWS

UPDATE_OPTIONS = ("threads", "progress", "shuffle")
"""The options that `BaseMLP.partial_fit` passes again. The model keeps the others."""


@dataclass(eq=False, repr=False, kw_only=True)
class BaseMLP(MLPParameters, BaseTableEstimator):
    """What both estimators share. Its `_train_model` wraps that of the regressor's or the classifier's base."""

    family: ClassVar[str] = "mlp"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights, of shape (inputs, units). The first layer's inputs are scaled and binned."""
        return [layer.weights for layer in self._get_layers()]

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's biases."""
        return [layer.biases for layer in self._get_layers()]

    @property
    def n_layers_(self) -> int:
        """The number of layers, with the inputs as one."""
        return len(self._get_layers()) + 1

    @property
    def loss_curve_(self) -> list[float]:
        """The mean training loss of each epoch."""
        check_is_fitted(self, "model_")
        return list(self.model_.history["loss"].tolist())

    @property
    def loss_(self) -> float:
        """The mean training loss of the last epoch."""
        return self.loss_curve_[-1]

    def _get_layers(self) -> list[Layer]:
        check_is_fitted(self, "model_")
        return self.model_.layers

    def _train_model(self, X: MatrixLike, y: Array, options: Options) -> Model:
        options = translate_parameters(self, options, len(y))
        if self.warm_start and hasattr(self, "model_"):
            options["initial"] = self.model_
        if len(y) < MIN_VALIDATED_ROWS and self.shuffle and not requires_early_stopping(self) and _is_matrix(X):
            X, y, options["weight"] = _merge_identical_rows(X, y, options.get("weight", np.ones(len(y))))
        return super()._train_model(X, y, options)

    def _fit_one_epoch(self, X: MatrixLike, y: VectorLike, sample_weight: VectorLike) -> None:
        """Start `partial_fit` with a fit of one epoch on all rows."""
        if requires_early_stopping(self):
            raise OptionError("partial_fit holds out no rows, so it needs early_stopping='auto' or False.")
        parameters = self.get_params()
        try:
            self.set_params(max_iter=1, early_stopping=False).fit(X, y, sample_weight)
        finally:
            self.set_params(**parameters)

    def _update_model(self, X: MatrixLike, y: Array, weight: Array) -> None:
        """Continue ``model_`` for one epoch on validated rows."""
        options = {name: value for name, value in self._build_options().items() if name in UPDATE_OPTIONS}
        self.model_.update(X, y, weight=weight, **options)
        self.n_iter_ = self.model_.fit.epochs

    def _validate_update(self, X: MatrixLike, y: VectorLike, weight: VectorLike) -> tuple[MatrixLike, Array, Array]:
        """Return the rows, the target and the weights of a later call of `partial_fit`."""
        X = self._validate_rows(X, reset=False)
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_consistent_length(X, y)
        return X, y, np.ones(len(y)) if weight is None else as_weights(weight, len(y))


@dataclass(eq=False, repr=False, kw_only=True)
class MLPRegressor(BaseMLP, BaseTableRegressor):
    """A multilayer perceptron for a number, with scikit-learn's parameter names and defaults that need no tuning.

    It takes a data frame with categories, dates, text and missing values, an array, or a sparse matrix, and scales the
    inputs itself. The fitted `schuss.Model` is ``model_``.

    Parameters
    ----------
    hidden_layer_sizes, batch_size, learning_rate_init, dropout, weight_decay, bin_count
        ``"auto"`` chooses each from the data.
    activation
        ``"relu"`` or ``"tanh"``.
    solver
        ``"auto"`` is AdamW with dropout and averaged weights. ``"adam"``, with ``beta_1``, ``beta_2`` and ``epsilon``,
        ``"sgd"``, with ``momentum`` and ``nesterovs_momentum``, and any other optimizer run without those.
    alpha
        The L2 penalty, which is divided by the batch size as in scikit-learn.
    learning_rate, power_t
        ``"constant"``, or ``"invscaling"`` to divide the rate by the number of rows seen to the power ``power_t``.
    early_stopping, validation_fraction, n_iter_no_change, tol, max_iter
        Stop once ``n_iter_no_change`` epochs lower the held-out loss by less than ``tol`` of it. ``"auto"`` does so
        from 100 rows, unless a named ``solver`` has a ``max_iter``.
    loss, quantile, power
        A regression loss of `schuss.train`, such as ``"poisson"`` or ``"quantile"``, and its parameter.
    shuffle, warm_start, verbose, random_state, n_jobs, dtype
        The seed is 0 by default, and training uses all cores and ``"float32"``.

    Examples
    --------
    >>> import numpy as np
    >>> from schuss import MLPRegressor
    >>> x = np.linspace(-3, 3, 400)
    >>> MLPRegressor().fit(x[:, None], x**2).predict([[2.0]]).round()
    array([4.])
    """

    quantile: float = 0.5
    power: float = 1.5

    def partial_fit(self, X: MatrixLike, y: VectorLike, sample_weight: VectorLike = None) -> Self:
        """Train for one epoch on these rows. The first call fixes the layers and the scaling of the inputs."""
        if hasattr(self, "model_"):
            X, y, weight = self._validate_update(X, y, sample_weight)
            self._update_model(X, y.astype(float, copy=False), weight)
        else:
            self._fit_one_epoch(X, y, sample_weight)
        return self


@dataclass(eq=False, repr=False, kw_only=True)
class MLPClassifier(BaseMLP, BaseTableClassifier):
    """A multilayer perceptron for a class. It has the parameters of `schuss.MLPRegressor`, except those of the loss.

    The class labels of ``model_`` are indices into ``classes_``.

    Parameters
    ----------
    class_weight
        A weight for each class, or ``"balanced"``.

    Examples
    --------
    >>> from schuss import MLPClassifier
    >>> X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> MLPClassifier().fit(X, ["same", "other", "other", "same"]).predict(X).tolist()
    ['same', 'other', 'other', 'same']
    """

    def partial_fit(
        self, X: MatrixLike, y: VectorLike, classes: VectorLike = None, sample_weight: VectorLike = None
    ) -> Self:
        """Train for one epoch on these rows. The first call fixes the layers, and needs a row of each class."""
        if isinstance(self.class_weight, str):
            raise OptionError(f"partial_fit needs class_weight as a weight for each class, not {self.class_weight!r}.")
        is_fitted = hasattr(self, "model_")
        expected = self.classes_ if is_fitted else np.unique(y)
        if classes is not None and not np.array_equal(np.unique(classes), expected):
            raise DataError(
                f"classes is {np.unique(classes).tolist()}, but the first call's y has {expected.tolist()}. "
                "That call needs at least one row of each class."
            )
        if not is_fitted:
            self._fit_one_epoch(X, y, sample_weight)
            return self
        X, y, weight = self._validate_update(X, y, sample_weight)
        if not (is_known := np.isin(y, self.classes_)).all():
            raise DataError(f"y has {np.unique(y[~is_known]).tolist()}, but classes_ is {self.classes_.tolist()}.")
        class_indices = np.asarray(self.classes_.searchsorted(y))
        class_weights: dict[Any, float] = self.class_weight or {}
        factors = np.array([class_weights.get(label, 1.0) for label in self.classes_.tolist()])
        self._update_model(X, class_indices, weight * factors[class_indices])
        return self


def _is_matrix(X: MatrixLike) -> bool:
    return isinstance(X, np.ndarray) or sparse.issparse(X)


def _merge_identical_rows(X: MatrixLike, y: Array, weight: Array) -> tuple[MatrixLike, Array, Array]:
    """Return the distinct rows that have weight, in a canonical order, each with its total weight.

    A whole-number weight then gives exactly the fit of repeated rows. On many rows it does so only in expectation.
    """
    matrix = sparse.csr_array(X).sorted_indices()
    _, target_codes = np.unique(y, return_inverse=True)
    groups: dict[tuple[int, bytes, bytes], list[int]] = {}
    for row in np.flatnonzero(weight).tolist():
        entries = slice(*matrix.indptr[row : row + 2])
        key = target_codes[row], matrix.indices[entries].tobytes(), matrix.data[entries].tobytes()
        groups.setdefault(key, []).append(row)
    sorted_groups = [groups[key] for key in sorted(groups)]
    first_rows = [rows[0] for rows in sorted_groups]
    return X[first_rows], y[first_rows], np.array([weight[rows].sum() for rows in sorted_groups])
