"""What the classifier and the regressor share: ``fit``, ``partial_fit`` and the fitted attributes."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.model_selection import ShuffleSplit, StratifiedShuffleSplit
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from schuss.data.blocks import Array, Block
from schuss.data.memory_layout import to_row_major
from schuss.errors import DataError, OptionError
from schuss.estimators import fitting
from schuss.estimators.input_checks import (
    CheckedMatrix,
    MatrixLike,
    VectorLike,
    validate_fit_input,
    validate_partial_fit_input,
)
from schuss.estimators.parameters import Options, SGDParameters
from schuss.estimators.prediction import get_float_dtype
from schuss.features.array_encoder import ArrayEncoder
from schuss.features.targets import as_weights
from schuss.options import Settings
from schuss.solvers.state import History
from schuss.training.result import FitResult

if TYPE_CHECKING:
    from schuss.training.online import OnlineSession


class BaseSGD(SGDParameters, BaseEstimator):  # type: ignore[misc]
    """As in scikit-learn, ``coef_``, ``intercept_`` and ``t_`` are the model, and later calls honor changes to them."""

    coef_: CheckedMatrix
    intercept_: Array
    gap_: float | None
    _encoder: ArrayEncoder
    _dtype: np.dtype[Any]
    """The dtype of ``coef_``."""
    _previous: "FitResult | OnlineSession | None" = None
    """The optimizer's state after the last call."""
    _previous_options: Options | None = None
    """The options that defined the objective and the optimizer in the last call."""
    _partial_fit_parameters: tuple[object, ...] = ()
    """The parameter values in the last call, if that was `partial_fit`."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    @property
    def history_(self) -> dict[str, Array]:
        """Columns by name, with one entry for each epoch of the last call."""
        # Under tol=None, `n_iter_` counts the epochs after convergence too, which repeat the last record.
        skipped_count = self.n_iter_ - len(self._history)
        columns = self._history.to_columns()
        columns = {name: np.pad(column, (0, skipped_count), "edge") for name, column in columns.items()}
        columns["epoch"][len(self._history) :] += np.arange(1, skipped_count + 1)
        return columns

    def fit(
        self,
        X: MatrixLike,
        y: VectorLike,
        coef_init: ArrayLike | None = None,
        intercept_init: ArrayLike | None = None,
        sample_weight: VectorLike = None,
    ) -> Self:
        """Fit the model, from ``coef_init`` and ``intercept_init`` if they are given, and return it."""
        self._check_parameters()
        # Training detects NaN and infinity without an extra pass, but only in rows of positive weight.
        is_weighted = sample_weight is not None or getattr(self, "class_weight", None) is not None
        X, y = validate_fit_input(self, X, y, ensure_all_finite=is_weighted or bool(self.early_stopping))
        classes = self._find_classes(y)
        options = self._build_options()
        X = to_row_major(X, options["threads"], may_densify=self._uses_automatic_solver())
        encoder = fitting.build_encoder(classes, X.shape[1])
        validation_block = None
        if self.early_stopping:
            weight = as_weights(1 if sample_weight is None else sample_weight, len(y))
            mask = self._draw_validation_mask(y, weight, is_stratified=classes is not None)
            validation_block = fitting.encode_block(encoder, X[mask], y[mask], weight[mask])
            sample_weight = weight * ~mask
        block = fitting.encode_block(encoder, X, y, sample_weight)
        options["class_weight"] = self._compute_class_weights(classes, block)

        run_options = self._build_stopping_options() | {"seed": self._draw_seed()}
        if self.warm_start and hasattr(self, "coef_"):
            coef_init = self._get_dense_coef() if coef_init is None else coef_init
            intercept_init = self.intercept_ if intercept_init is None else intercept_init
        if coef_init is not None or intercept_init is not None:
            run_options["initial"] = fitting.check_initial_model(coef_init, intercept_init, encoder)
        settings = Settings.parse(options | run_options)
        result = fitting.fit_block(block, settings, classes, validation_block=validation_block)

        use_float32 = X.dtype == np.float32 and fitting.is_float32_sufficient(result, self.tol)
        self._dtype = np.dtype(np.float32 if use_float32 else np.float64)
        self._encoder = encoder
        self._previous_options = options
        self._partial_fit_parameters = ()
        self._store_result(result, result.state.history)
        self.n_iter_ = self.max_iter if self.tol is None and result.converged else result.epochs
        self.t_ = 1.0 + self.n_iter_ * len(y)
        fitting.warn_if_not_converged(result, self.tol, is_certified=self._uses_automatic_solver())
        return self

    def _partial_fit(self, X: MatrixLike, y: VectorLike, classes: Array | None, sample_weight: VectorLike) -> Self:
        """Run one epoch on these rows. While the parameters are unchanged, all that derives from them is reused."""
        is_first_call = not hasattr(self, "coef_")
        parameter_values = self._get_parameter_values()
        has_new_parameters = is_first_call or parameter_values != self._partial_fit_parameters
        if has_new_parameters:
            self._check_parameters()
        X, y = validate_partial_fit_input(self, X, y, reset=is_first_call)
        encoder = fitting.build_encoder(classes, X.shape[1]) if has_new_parameters else self._encoder
        block = fitting.encode_block(encoder, X, y, sample_weight)
        seen_row_count = 0.0 if is_first_call else getattr(self, "t_", 1.0) - 1

        options = self._previous_options
        if has_new_parameters or options is None:
            options = self._build_options() | {"class_weight": self._compute_class_weights(classes, None)}
            self._encoder = encoder
            self._dtype = get_float_dtype(X) if is_first_call else np.result_type(self._get_dense_coef(), np.float32)
            if self._uses_automatic_solver():
                self._start_online_session(block, options, int(seen_row_count))
            elif not isinstance(self._previous, FitResult):
                self._previous = None
        if self._previous is None or isinstance(self._previous, FitResult):
            self._run_scheduled_epoch(block, options, seen_row_count)
        else:
            self._run_online_epoch(block, self._previous)
        self.n_iter_ = 1
        self.t_ = 1 + seen_row_count + X.shape[0]
        self._previous_options = options
        self._partial_fit_parameters = parameter_values
        return self

    def _start_online_session(self, block: Block, options: Options, step: int) -> None:
        """Replace ``_previous`` by a session that continues from it, and from the current coefficients."""
        from schuss.training.online import start_online_session

        settings = Settings.parse(options)
        initial = self._get_current_model() if hasattr(self, "coef_") else None
        self._previous = start_online_session(block, settings, self._encoder.classes, initial, self._previous, step)

    def _run_online_epoch(self, block: Block, session: "OnlineSession") -> None:
        """Run one epoch of online SGD. In float64, ``coef_`` is a view of the session's array, so nothing is copied."""
        model = session.learner.model
        if hasattr(self, "coef_") and not self._is_view_of(model.coef, model.intercept):
            # Take over the values that the user has changed. The others keep their float64 digits.
            for exact, current in zip((model.coef, model.intercept), self._get_current_model(), strict=True):
                np.copyto(exact, current, where=current != exact.astype(self._dtype))
        record = session.run_epoch(block, self._draw_seed() if self.shuffle and block.row_count > 1 else None)
        self._store_model(model.coef, model.intercept)
        self._history = History([record])
        self.gap_ = None
        self.converged_ = False
        if self.verbose:
            self._build_callback(can_stop=False)(record._asdict())

    def _run_scheduled_epoch(self, block: Block, options: Options, seen_row_count: float) -> None:
        """Run one epoch of an explicit optimizer. Its state carries over unless the model or ``options`` changed."""
        run_options: Options = {"epochs": 1, "seed": self._draw_seed()}
        if self.verbose:
            run_options["callback"] = self._build_callback(can_stop=False)
        previous = self._get_resumable_result(options)
        if previous is None:
            run_options |= options | {"initial": self._get_current_model() if hasattr(self, "coef_") else None}
        else:
            run_options |= {"threads": options["threads"], "device": options["device"]}
            if previous.loss is None or previous.config.missing_options:  # Pickling drops unregistered formulas.
                run_options |= {"loss": options["loss"], "optimizer": options["optimizer"]}
        # A schedule counts the optimizer's updates, but scikit-learn's rates follow `t_`, which counts rows.
        step_offset = 0.0
        if options["batch_size"] == 1:
            step_offset = seen_row_count - (previous.state.step if previous else 0)
        if schedule := self._build_schedule(step_offset):
            run_options["learning_rate"] = schedule
        result = fitting.fit_block(block, Settings.parse(run_options), self._encoder.classes, previous=previous)
        self._store_result(result, History().with_records(result.state.history.get_last(1)))

    def _get_resumable_result(self, options: Options) -> FitResult | None:
        """Return the last call's result if it had these ``options``, and ``coef_`` and ``intercept_`` still match."""
        previous = self._previous
        if not (isinstance(previous, FitResult) and hasattr(self, "coef_") and options == self._previous_options):
            return None
        pairs = zip((previous.coef, previous.intercept), self._get_current_model(), strict=True)
        is_unchanged = all(np.array_equal(old.astype(self._dtype), new.astype(self._dtype)) for old, new in pairs)
        return previous if is_unchanged else None

    def _get_dense_coef(self) -> Array:
        return np.asarray(self.coef_.toarray() if sparse.issparse(self.coef_) else self.coef_)

    def _get_current_model(self) -> tuple[Array, Array]:
        """Return ``coef_`` and ``intercept_`` in float64, with one row for each output."""
        return fitting.check_initial_model(self._get_dense_coef(), self.intercept_, self._encoder)

    def _is_view_of(self, coef: Array, intercept: Array) -> bool:
        """Return whether ``coef_`` and ``intercept_`` are views of these arrays."""
        return getattr(self.coef_, "base", None) is coef and getattr(self.intercept_, "base", None) is intercept

    def _store_result(self, result: FitResult, history: History) -> None:
        """Set the fitted attributes from ``result``, except ``n_iter_`` and ``t_``."""
        self._store_model(result.coef.copy(), result.intercept.copy())
        self._previous = result
        self._history = history
        self.gap_ = result.gap
        self.converged_ = result.converged

    def _store_model(self, coef: Array, intercept: Array) -> None:
        """Set ``coef_``, ``intercept_`` and ``classes_``, in scikit-learn's shapes and dtypes; as views if possible."""
        classes = self._encoder.classes
        if classes is not None:
            self.classes_ = classes
        self.coef_ = coef[0 if classes is None else ...].astype(self._dtype, copy=False)
        # scikit-learn keeps a single intercept in float64.
        self.intercept_ = intercept[...].astype(self._dtype if len(coef) > 1 else float, copy=False)

    def _draw_validation_mask(self, y: Array, weight: Array, *, is_stratified: bool) -> Array:
        """Return a mask of the rows that scikit-learn would hold out for early stopping."""
        random_state = self._draw_seed() if isinstance(self.random_state, np.random.Generator) else self.random_state
        splitter_type = StratifiedShuffleSplit if is_stratified else ShuffleSplit
        splitter = splitter_type(1, test_size=self.validation_fraction, random_state=random_state)
        mask = np.zeros(len(y), bool)
        _, validation_rows = next(splitter.split(mask, y))
        mask[validation_rows] = True
        if not weight[mask].any():
            raise DataError(
                "The sample weights for validation set are all zero, consider using a different random state."
            )
        return mask

    def _find_classes(self, y: Array) -> Array | None:
        """Return the sorted classes in ``y``, or None for a regressor."""
        return None

    def _compute_class_weights(self, classes: Array | None, block: Block | None) -> dict[object, float] | None:
        """Return each class's weight, or None if they are all 1. ``block`` is None in `partial_fit`."""
        return None

    def _check_no_early_stopping(self) -> None:
        """Raise if the first `partial_fit` is called with ``early_stopping``, as scikit-learn does."""
        if self.early_stopping and not hasattr(self, "coef_"):
            raise OptionError("early_stopping should be False with partial_fit, which runs a single epoch.")

    def sparsify(self) -> Self:
        """Store ``coef_`` as a sparse matrix, drop the optimizer's state, and return the model."""
        check_is_fitted(self)
        matrix_type = sparse.csr_array if get_config()["sparse_interface"] == "sparray" else sparse.csr_matrix
        self.coef_ = matrix_type(np.atleast_2d(self._get_dense_coef()))
        self._previous = None
        self._partial_fit_parameters = ()
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array again, and return the model."""
        check_is_fitted(self)
        coef = self._get_dense_coef()
        self.coef_ = coef if hasattr(self, "classes_") else coef.ravel()
        return self
