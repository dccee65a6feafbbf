"""`SGDClassifier`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import unique_labels

from schuss.data.blocks import Array, Block
from schuss.errors import DataError, OptionError
from schuss.estimators.base import BaseSGD
from schuss.estimators.input_checks import MatrixLike, VectorLike
from schuss.estimators.parameters import Options, declare_parameter
from schuss.estimators.prediction import compute_scores
from schuss.features.targets import choose_classes, find_distinct_labels
from schuss.formulas import sklearn_conventions
from schuss.formulas.loss_selection import get_loss_task
from schuss.formulas.losses import Loss
from schuss.model import outputs
from schuss.options import CLASS_WEIGHTS, NON_NEGATIVE, Constraint, check_value

MARGIN_LOSSES = [name for name in Loss.registry if get_loss_task(name) == "classification" and name != "hinge"]
SIGNED_LOSSES: dict[str, Callable[..., Loss]] = {
    "squared_error": sklearn_conventions.SignedSquaredError,
    "huber": sklearn_conventions.SignedHuber,
    "epsilon_insensitive": sklearn_conventions.SignedEpsilonInsensitive,
    "squared_epsilon_insensitive": sklearn_conventions.SignedSquaredEpsilonInsensitive,
}
"""The regression losses, which scikit-learn's classifier fits to targets of -1 and 1."""

CUSTOM_LOSS = Constraint(
    "a schuss.Loss for classification", lambda loss: isinstance(loss, Loss) and loss.is_classification
)


@dataclass(eq=False, repr=False, kw_only=True)
class SGDClassifier(ClassifierMixin, BaseSGD):  # type: ignore[misc]
    """A linear classifier with the interface of scikit-learn's, which by default trains to a certified optimum.

    The objective is the weighted mean loss plus ``alpha`` times the penalty on the raw coefficients. With three or
    more classes ``log_loss`` is multinomial, and any other loss is one-vs-rest. Parameters and
    attributes that are not listed here are as in `sklearn.linear_model.SGDClassifier`.

    Parameters
    ----------
    learning_rate, eta0, power_t, average
        By default the automatic solver runs, which has no learning rate. ``"constant"``, ``"optimal"``,
        ``"invscaling"``, ``"adaptive"``, ``"pa1"`` and ``"pa2"`` select SGD with scikit-learn's schedules. Setting only
        ``eta0``, ``power_t`` or ``average`` selects its default schedule, ``"optimal"``.
    tol
        For the automatic solver, the tolerance on the relative optimality gap. For SGD, the smallest decrease of the
        loss that counts as an improvement. None runs all ``max_iter`` epochs.
    n_jobs
        The number of threads. By default, one for each core.
    optimizer, batch_size, device
        As for `schuss.train`.

    Attributes
    ----------
    converged_ : bool
        Whether the objective is certified to be within ``tol`` of its minimum.
    gap_ : float or None
        The bound on the relative optimality gap, if the solver computed one.

    Examples
    --------
    >>> from schuss import SGDClassifier
    >>> model = SGDClassifier().fit([[1, 2000], [2, 1990], [8, 2005], [9, 1995]], ["low", "low", "high", "high"])
    >>> model.predict([[7, 2001]]).tolist(), model.converged_
    (['high'], True)
    """

    default_learning_rate = "optimal"
    default_power_t = 0.5
    passive_aggressive_loss = "hinge"

    loss: str | Loss = declare_parameter("hinge", CUSTOM_LOSS, *MARGIN_LOSSES, *SIGNED_LOSSES, kw_only=False)
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = declare_parameter(None, CLASS_WEIGHTS, "balanced")

    def partial_fit(
        self, X: MatrixLike, y: VectorLike, classes: VectorLike = None, sample_weight: VectorLike = None
    ) -> Self:
        """Run one epoch on these rows, and return the model. The first call must list all ``classes``."""
        self._check_no_early_stopping()
        fitted_classes = getattr(self, "classes_", None)
        if fitted_classes is None:
            if classes is None:
                raise DataError("classes must be passed on the first call to partial_fit.")
            fitted_classes = self._find_classes(np.asarray(classes))
        elif classes is not None and not _has_same_classes(classes, fitted_classes):
            raise DataError(
                f"classes={classes!r} is not the same as on the last call to partial_fit: {fitted_classes!r}."
            )
        return self._partial_fit(X, y, fitted_classes, sample_weight)

    def decision_function(self, X: MatrixLike) -> Array:
        """Return the score of ``classes_[1]`` for two classes, and otherwise a column of scores for each class."""
        scores = compute_scores(self, X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: MatrixLike) -> Array:
        """Return each row's class."""
        class_indices = outputs.predict_class_indices(compute_scores(self, X))
        return np.take(self.classes_, class_indices)

    @property
    def _link(self) -> Literal["logit", "margin"]:
        return "logit" if self.loss == "log_loss" or getattr(self.loss, "link", None) == "logit" else "margin"

    def _has_probabilities(self) -> bool:
        if self._link != "logit" and self.loss != "modified_huber":
            raise AttributeError(f"probability estimates are not available for loss={self.loss!r}")
        return True

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: MatrixLike) -> Array:
        """Return a column of probabilities for each class. Only ``log_loss`` and ``modified_huber`` have them."""
        return outputs.compute_probabilities(compute_scores(self, X), self._link)

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: MatrixLike) -> Array:
        """Return the log probabilities, which under ``log_loss`` stay finite where the probabilities underflow."""
        return outputs.compute_log_probabilities(compute_scores(self, X), self._link)

    def _build_loss_options(self) -> Options:
        if isinstance(self.loss, Loss) or self.loss not in SIGNED_LOSSES:
            return {"loss": self.loss}
        loss_type = SIGNED_LOSSES[self.loss]
        return {"loss": loss_type(epsilon=float(self.epsilon)) if hasattr(loss_type, "epsilon") else loss_type()}

    def _find_classes(self, y: Array) -> Array | None:
        classes = find_distinct_labels(y)
        kind = classes.dtype.kind
        if not (kind in "biuU" or (kind == "f" and all(label.is_integer() for label in classes.tolist()))):
            classes = unique_labels(classes).astype(y.dtype)  # This raises scikit-learn's error for a continuous y.
        if len(classes) < 2:
            raise DataError(f"The number of classes has to be greater than one; got {len(classes)} class.")
        return choose_classes("y", classes, len(y), "classification")[0]

    def _compute_class_weights(self, classes: Array | None, block: Block | None) -> dict[object, float] | None:
        assert classes is not None
        if not self.class_weight:
            return None
        if self.class_weight != "balanced":
            for label, weight in self.class_weight.items():
                check_value(f"The class_weight of {label!r}", weight, NON_NEGATIVE)
            weights = compute_class_weight(dict(self.class_weight), classes=classes, y=classes)
        elif block is not None:
            assert block.target is not None
            class_totals = np.bincount(block.target.astype(np.intp), block.weight, len(classes))
            weights = class_totals.sum() / (len(classes) * np.where(class_totals > 0, class_totals, np.inf))
        elif self._previous_options is not None:
            # The rows of one `partial_fit` call cannot estimate the class frequencies.
            previous_weights: dict[object, float] | None = self._previous_options["class_weight"]
            return previous_weights
        else:
            raise OptionError(
                "class_weight 'balanced' is not supported for partial_fit. In order to use 'balanced' weights, use "
                "compute_class_weight('balanced', classes=classes, y=y). In place of y you can use a large enough "
                "sample of the full training set target to properly estimate the class frequency distributions. "
                "Pass the resulting weights as the class_weight parameter."
            )
        return None if (weights == 1).all() else dict(zip(classes.tolist(), weights.tolist(), strict=True))


def _has_same_classes(classes: VectorLike, fitted_classes: Array) -> bool:
    """Return whether ``classes`` lists ``fitted_classes``. The first test skips sorting in the usual case."""
    return np.array_equal(classes, fitted_classes) or np.array_equal(np.unique(classes), fitted_classes)
