"""The base classes of the estimators that wrap `schuss.train`, and take frames with categories and missing values."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, assert_all_finite, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from schuss.api import train
from schuss.data.blocks import Array
from schuss.errors import DataError, DataWarning, OptionError
from schuss.estimators.input_checks import MatrixLike, VectorLike
from schuss.estimators.parameters import JOB_COUNT, RANDOM_STATE, Options
from schuss.features.matrices import FLOAT_DTYPES
from schuss.features.targets import as_weights
from schuss.formulas.loss_selection import get_loss_task
from schuss.formulas.losses import Loss
from schuss.model.model import Model
from schuss.options import check_value


@dataclass(eq=False, repr=False, kw_only=True)
class BaseTableEstimator(BaseEstimator):  # type: ignore[misc]
    """An estimator whose dataclass fields are options of `schuss.train`, and whose fitted `Model` is ``model_``.

    A data frame is read as `schuss.train` reads it. Any other ``X`` holds numbers, with NaN for a missing value.
    """

    family: ClassVar[str]
    """The ``model`` option."""

    random_state: int | np.random.RandomState | np.random.Generator | None = None
    n_jobs: int | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: MatrixLike, y: VectorLike, sample_weight: VectorLike = None) -> Self:
        """Fit the model, and return the estimator."""
        if y is None:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        options = self._build_options()
        X = self._validate_rows(X, reset=True)
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_consistent_length(X, y)
        if sample_weight is not None:
            options["weight"] = as_weights(sample_weight, len(y))
            if not options["weight"].any():
                raise DataError("Every sample_weight is zero. At least one row needs a positive weight.")
        if isinstance(X, np.ndarray) and np.isnan(X).any():
            # Only a table may have missing values. With this option, an array is read as one.
            options["numeric"] = [f"x{index}" for index in range(X.shape[1])]
        self.model_: Model = self._train_model(X, y, options)
        self.n_iter_: int = self.model_.fit.epochs
        return self

    def _train_model(self, X: MatrixLike, y: Array, options: Options) -> Model:
        """Return the model of validated rows."""
        raise NotImplementedError

    def _build_options(self) -> Options:
        """Return the options of `schuss.train`: each parameter that is not at its default, under its own name."""
        check_value("random_state", self.random_state, RANDOM_STATE, (None,))
        check_value("n_jobs", self.n_jobs, JOB_COUNT, (None,))
        options: Options = {"model": self.family, "progress": False}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_default = type(value) is type(field.default) and value == field.default
            if not is_default:
                options[field.name] = value
        if options.pop("random_state", None) is not None:
            options["seed"] = self._draw_seed()
        if options.pop("n_jobs", None) is not None:
            options["threads"] = effective_n_jobs(self.n_jobs)
        return options

    def _draw_seed(self) -> int:
        """Return ``random_state`` if it is an integer, and otherwise a seed drawn from it."""
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        if isinstance(self.random_state, np.random.Generator):
            return int(self.random_state.integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _validate_rows(self, X: MatrixLike, *, reset: bool) -> MatrixLike:
        """Return a frame unchanged, and anything else as a float matrix. Record or check the features."""
        if not reset:
            check_is_fitted(self, "model_")
        if hasattr(X, "columns"):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_data(
            self,
            X,
            reset=reset,
            accept_sparse="csr" if self.__sklearn_tags__().input_tags.sparse else False,
            dtype=list(FLOAT_DTYPES),
            ensure_all_finite=True if sparse.issparse(X) else "allow-nan",
        )

    def _call_model(self, method_name: str, X: MatrixLike) -> Array:
        """Return the result of a method of ``model_``. Missing values are ordinary input here, so they do not warn."""
        X = self._validate_rows(X, reset=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Missing values", DataWarning)
            result: Array = getattr(self.model_, method_name)(X)
        return result


@dataclass(eq=False, repr=False, kw_only=True)
class BaseTableRegressor(RegressorMixin, BaseTableEstimator):  # type: ignore[misc]
    """A `BaseTableEstimator` of a number."""

    loss: str | Loss = "squared_error"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        loss = Loss.registry.get(self.loss) if isinstance(self.loss, str) else self.loss
        tags.target_tags.positive_only = getattr(loss, "link", None) == "log"
        return tags

    def predict(self, X: MatrixLike) -> Array:
        """Return each row's prediction."""
        return self._call_model("predict", X)

    def _train_model(self, X: MatrixLike, y: Array, options: Options) -> Model:
        if get_loss_task(self.loss) != "regression":
            raise OptionError(f"The loss of {type(self).__name__} must be one for regression, not {self.loss!r}.")
        return train(X, y.astype(float, copy=False), **options | {"loss": self.loss})


@dataclass(eq=False, repr=False, kw_only=True)
class BaseTableClassifier(ClassifierMixin, BaseTableEstimator):  # type: ignore[misc]
    """A `BaseTableEstimator` of a class. The labels of ``model_`` are indices into ``classes_``."""

    class_weight: dict[Any, float] | str | None = None

    def decision_function(self, X: MatrixLike) -> Array:
        """Return each row's log odds of ``classes_[1]`` or, with three or more classes, a score for each."""
        return self._call_model("decision_function", X)

    def predict(self, X: MatrixLike) -> Array:
        """Return each row's most probable class."""
        class_indices = self._call_model("predict", X)
        labels: Array = self.classes_[class_indices.astype(np.intp)]
        return labels

    def predict_proba(self, X: MatrixLike) -> Array:
        """Return each row's probability of each of ``classes_``."""
        return self._call_model("predict_proba", X)

    def predict_log_proba(self, X: MatrixLike) -> Array:
        """Return the logarithm of `predict_proba`, without its underflow."""
        return self._call_model("predict_log_proba", X)

    def _train_model(self, X: MatrixLike, y: Array, options: Options) -> Model:
        check_classification_targets(y)
        # A table's labels are parsed, so that "NA" is missing and "a" equals "A". scikit-learn's are opaque.
        classes, class_indices = np.unique(y, return_inverse=True)
        weight = options.get("weight")
        if options.pop("class_weight", None) is not None:
            class_weights = compute_class_weight(self.class_weight, classes=classes, y=y, sample_weight=weight)
            options["weight"] = class_weights[class_indices] * (1.0 if weight is None else weight)
        if len(classes) < 2:
            raise DataError(f"A classifier needs at least two classes, but y has only one class: {classes.tolist()}.")
        if "weight" in options:
            # A class whose rows all have a weight of 0 is not among `classes_`.
            is_present = np.bincount(class_indices, options["weight"]) > 0
            class_indices = np.maximum(np.cumsum(is_present) - 1, 0)[class_indices]
            classes = classes[is_present]
        model = train(X, class_indices, **options | {"loss": "log_loss"})
        self.classes_: Array = classes
        return model
