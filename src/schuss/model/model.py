"""The fitted model: an encoder that turns rows into features, and the fit that scores them."""

import copy
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from schuss import archive
from schuss.additive.options import check_additive_options
from schuss.cluster import connect_cluster
from schuss.data.blocks import Array, Block
from schuss.data.device import ForeignArray, match_array_type
from schuss.errors import OptionError, format_option
from schuss.features.encoder import EncodedBatch, Encoder, TypedName
from schuss.features.matrices import InputData
from schuss.features.targets import VectorArgument
from schuss.inference.eligibility import check_update_options
from schuss.model import diagnostics, outputs
from schuss.model.explanation.groups import check_has_terms
from schuss.model.explanation.importance import build_term_table
from schuss.model.metrics import Metrics
from schuss.model.predictor import Predictor
from schuss.model.progressive import ProgressiveValidation
from schuss.model.summary import build_summary_dict, format_summary
from schuss.model.validation import check_update_weights, compute_validation_metrics, open_encoded_data, open_validation
from schuss.model.versions import FileVersions, read_checksum
from schuss.network.defaults import check_network_options
from schuss.network.summary import FamilyAttributeError, check_has_coefficients
from schuss.options import FLAG, TEXT, Settings, check_value
from schuss.training.checkpoint import restore_defaults_version
from schuss.training.result import FitResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from onnx import ModelProto

    from schuss.inference.result import Inference
    from schuss.model.explanation.contributions import ExplainedBatch
    from schuss.model.intervals import IntervalBatch
    from schuss.network.architecture import Layer
    from schuss.plots.figures import AxesLike


class _ModelState(NamedTuple):
    """Everything that `Model.update` changes, in one object, so that it is replaced atomically."""

    predictor: Predictor
    training_sample: Block | None
    validation_metrics: Metrics | None


def _delegate_to_fit(name: str, doc: str) -> Any:
    """Return a read-only property for the attribute ``name`` of `Model.fit`."""
    return property(lambda model: getattr(model.fit, name), doc=doc)


class Model:
    """A trained model of any `family`, as returned by `schuss.train` and `schuss.load`.

    Its methods take new rows in any form that `schuss.train` does. They accept the file options, such as
    ``separator``, and ``offset`` or ``exposure`` as an array or a column's name; by default the name in training.
    With ``cluster``, its workers read and score the rows.

    Examples
    --------
    >>> import schuss
    >>> model = schuss.train([[1], [2], [4]], [3, 5, 9])
    >>> model.predict([[10]]).round(6)
    array([21.])
    """

    def __init__(
        self,
        encoder: Encoder,
        fit: FitResult,
        sample: Block | None = None,
        validation_metrics: dict[str, float] | None = None,
    ) -> None:
        self._state = _ModelState(Predictor.from_fit(encoder, fit), sample, validation_metrics)
        self._update_lock = threading.RLock()
        self._file_versions = FileVersions()

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        predictor, _, validation_metrics = self._state
        return type(self), (predictor.encoder, predictor.fit, None, validation_metrics)

    def __repr__(self) -> str:
        return self.summary(top=10)

    @property
    def family(self) -> str:
        """The value of the option ``model`` in training."""
        return "mlp" if self.fit.network else "additive" if self.fit.additive else "linear"

    @property
    def encoder(self) -> Encoder:
        """The mapping from rows to features."""
        return self._state.predictor.encoder

    @property
    def fit(self) -> FitResult:
        """The result of training, with the optimizer's state."""
        return self._state.predictor.fit

    @property
    def coef(self) -> Array:
        """A copy of the coefficients in the data's units: (features,), or (classes, features) for three or more."""
        check_has_coefficients(self.fit, "coef")
        coef = self.fit.coef
        return np.array(coef[0] if len(coef) == 1 else coef)

    @property
    def intercept(self) -> float | Array:
        """The intercept: a number, or one for each class if there are three or more."""
        check_has_coefficients(self.fit, "intercept")
        intercept = self.fit.intercept
        return float(intercept[0]) if len(intercept) == 1 else intercept.copy()

    @property
    def layers(self) -> "list[Layer]":
        """A copy of an MLP's ``(weights, biases)`` for each layer, on its scaled inputs; see ``docs/networks.md``."""
        if self.fit.network is None:
            raise FamilyAttributeError(f"A {self.family} model has no layers. Its weights are coef and intercept.")
        return copy.deepcopy(self.fit.network.layers)

    @property
    def feature_names(self) -> list[str]:
        """The name of each coefficient."""
        return list(self.encoder.feature_names)

    @property
    def classes(self) -> Array | None:
        """The labels in order, or None for regression. With two, the score is for the second."""
        classes = self.encoder.classes
        return None if classes is None else classes.copy()

    @property
    def validation_metrics(self) -> dict[str, float] | None:
        """The result of `evaluate` on the ``validation`` rows of the last `train` or `update`, or None without any."""
        metrics = self._state.validation_metrics
        return None if metrics is None else dict(metrics)

    @property
    def progressive_metrics(self) -> dict[str, float] | None:
        """The result of `evaluate` on the rows of the last `update`, before it learned them; None without an update."""
        metrics = self.fit.progressive_metrics
        return None if metrics is None else dict(metrics)

    alpha: float = _delegate_to_fit("alpha", "The penalty strength that was used.")
    dispersion: float | None = _delegate_to_fit("dispersion", "That of the negative binomial loss, or None.")
    inference: "Inference | None" = _delegate_to_fit("inference", "Under ``covariance``: dispersion, deviance, AIC.")
    solver: str = _delegate_to_fit("solver", "The name of the solver that ran.")
    objective: float = _delegate_to_fit("objective", "The final objective, penalty included.")
    converged: bool = _delegate_to_fit("converged", "Whether the objective is certified within ``tol`` of its minimum.")
    stop_reason: str = _delegate_to_fit("stop_reason", "Why training ended.")
    gap: float | None = _delegate_to_fit("gap", "The certified relative optimality gap, or None if it is unknown.")
    certificate: str | None = _delegate_to_fit("certificate", "The kind of certificate that gave `gap`.")
    rounds: int | None = _delegate_to_fit("rounds", "On a cluster, the number of communication rounds in training.")
    history: dict[str, Array] = _delegate_to_fit("history", "Columns by name, with one entry per finished epoch.")
    path: dict[str, Array] | None = _delegate_to_fit("path", "After ``alpha='cv'``, the held-out loss of each alpha.")

    def predict(self, data: InputData, *, threshold: float | None = None, **options: Any) -> Array:
        """Return a value, or a class label, for each row.

        With a ``threshold``, a row gets the second of two classes if its probability is at least that. For a loss
        without probabilities, such as ``hinge``, the threshold applies to `decision_function`.
        """
        predictor = self._state.predictor
        outputs.check_threshold(predictor.fit, threshold)
        scores = _compute_scores(predictor, data, options)
        classes = predictor.encoder.classes
        if classes is None:
            return match_array_type(data, outputs.predict_values(scores, predictor.fit.link))
        class_indices = outputs.apply_threshold(scores, predictor.fit, threshold)
        return match_array_type(data, outputs.get_labels(class_indices, classes))

    def predict_proba(self, data: InputData, **options: Any) -> Array:
        """Return each row's probability of each of `classes`. Needs ``log_loss`` or ``modified_huber``."""
        predictor = self._state.predictor
        outputs.check_has_probabilities(predictor.fit)
        scores = _compute_scores(predictor, data, options)
        return match_array_type(data, outputs.compute_probabilities(scores, predictor.fit.link))

    def predict_log_proba(self, data: InputData, **options: Any) -> Array:
        """Return the logarithm of `predict_proba`, without its underflow."""
        predictor = self._state.predictor
        outputs.check_has_probabilities(predictor.fit)
        scores = _compute_scores(predictor, data, options)
        return match_array_type(data, outputs.compute_log_probabilities(scores, predictor.fit.link))

    def decision_function(self, data: InputData, **options: Any) -> Array:
        """Return the linear scores, offset included: (rows,), or (rows, classes) for three or more classes."""
        scores = _compute_scores(self._state.predictor, data, options)
        return match_array_type(data, scores[:, 0] if scores.shape[1] == 1 else scores)

    def score_chunks(
        self, data: InputData, *, keep: Sequence[str] = (), keep_types: bool = False, **options: Any
    ) -> Iterator[tuple[EncodedBatch, Array]]:
        """Yield the rows a chunk at a time, each with its scores of shape (rows, outputs), in bounded memory.

        A chunk's ``passthrough_columns`` holds the columns named in ``keep`` as Arrow arrays: their text, or with
        ``keep_types`` their values in the types that the data stores.
        """
        keep = list(map(TypedName, keep)) if keep_types else keep
        return self._state.predictor.score_rows(data, options, keep=keep)

    def evaluate(
        self,
        data: InputData,
        target: VectorArgument = None,
        *,
        weight: VectorArgument = None,
        threshold: float | None = None,
        **options: Any,
    ) -> dict[str, float]:
        """Compute the model's metrics on labeled rows, in one pass and bounded memory.

        Parameters
        ----------
        data
            The rows.
        target, weight
            Arrays or column names; by default the names in training.
        threshold
            As for `predict`. It affects ``accuracy``, ``precision``, ``recall`` and ``f1``.

        Returns
        -------
        dict
            ``rows``, ``skipped`` if any had no target or a weight of 0, and the weighted metrics that apply to the
            model, such as ``rmse``, ``deviance``, ``log_loss``, ``auc`` and ``f1``; see ``docs/evaluation.md``. Those
            that start with ``null_`` are the null model's. A metric that is undefined on these rows is NaN.

        Examples
        --------
        >>> import schuss
        >>> model = schuss.train([[1], [2], [4]], [3, 5, 9])
        >>> round(model.evaluate([[0], [1]], [1.5, 2.5])["rmse"], 6)
        0.5
        """
        return self._state.predictor.evaluate_rows(data, target, weight, options, threshold)

    def update(self, data: InputData, target: VectorArgument = None, **options: Any) -> Self:
        """Train on more rows in place, and return this model.

        After the automatic solver the result is close to a refit on all rows so far; a first-order optimizer
        continues from its state for one epoch. New category levels get coefficients. After an error or Ctrl-C the
        model is unchanged. Calls from several threads are serialized. `progressive_metrics` tells how well the model
        predicted these rows before it learned them.

        Parameters
        ----------
        data, target, **options
            As for `schuss.train`. For data that drifts, see ``docs/choosing.md``.

        Examples
        --------
        >>> import schuss
        >>> model = schuss.train([[1], [2], [4]], [3, 5, 9])
        >>> model.update([[3], [5]], [8, 12]).converged
        False
        """
        from schuss.training.fit import fit_linear_model  # imports Numba

        if options.get("time") is not None:
            raise OptionError(
                f"An update takes no {format_option('time')}: its progressive metrics already test on later rows."
            )
        settings = Settings.parse(options)
        check_network_options(settings, self.family)
        check_additive_options(settings, self.family, is_update=True)
        with self._update_lock:
            previous_state = self._state
            previous = previous_state.predictor
            check_update_options(options, has_inference=previous.fit.inference is not None)
            progressive = ProgressiveValidation(previous)
            with (
                connect_cluster(restore_defaults_version(settings)) as settings,
                open_encoded_data(
                    previous.encoder, data, target, settings, extend_vocabulary=True, observer=progressive
                ) as (
                    encoder,
                    source,
                ),
                open_validation(encoder, settings) as validation_set,
            ):
                check_update_weights(encoder, source, settings)
                validation = validation_set.source if validation_set else None
                if previous.fit.network is not None:
                    from schuss.network.fit import fit_network

                    fit = fit_network(source, settings, encoder, validation=validation, previous=previous.fit)
                elif previous.fit.additive is not None:
                    from schuss.additive.fit import fit_additive_model

                    _, fit = fit_additive_model(source, settings, encoder, validation=validation, previous=previous.fit)
                else:
                    fit = fit_linear_model(
                        source, settings, encoder.classes, validation=validation, previous=previous.fit
                    )
                fit = progressive.attach_metrics(fit, source, settings)
                metrics = compute_validation_metrics(encoder, fit, settings, source, validation_set)
            if self._state is not previous_state:
                raise OptionError("The callback updated this model, and finishing would discard that update.")
            self._state = _ModelState(Predictor.from_fit(encoder, fit), None, metrics)
            self._file_versions.update_count += 1
        return self

    def summary(self, top: int = 20) -> str:
        """Return a text report: how the model was trained, and its ``top`` most important terms and features."""
        predictor, _, validation_metrics = self._state
        return format_summary(predictor.encoder, predictor.fit, validation_metrics, top)

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as JSON-compatible values, with every coefficient by name."""
        predictor, _, validation_metrics = self._state
        return build_summary_dict(predictor.encoder, predictor.fit, validation_metrics)

    def get_coefficient_table(self, confidence: float = 0.95) -> dict[str, Array]:
        """Return the estimates of a model that was trained with ``covariance``, as columns by name.

        The columns are ``feature``, ``coefficient``, ``standard_error``, ``statistic``, ``p_value``, ``lower``,
        ``upper`` and others; see ``docs/inference.md``. The intercept is first, and a reference level has no row. A
        collinear or infinite coefficient has NaN, and its ``status`` says which it is.

        Examples
        --------
        >>> import schuss
        >>> model = schuss.train([[1], [2], [3], [4]], [2, 5, 5, 9], covariance="classical")
        >>> model.get_coefficient_table()["standard_error"].round(4)
        array([1.423 , 0.5196])
        """
        from schuss.inference.tables import build_coefficient_table  # imports SciPy

        predictor = self._state.predictor
        return build_coefficient_table(predictor.encoder, predictor.fit, confidence)

    def get_covariance_matrix(self) -> Array:
        """Return the covariance of the coefficients, in the order of the rows of `get_coefficient_table`."""
        from schuss.inference.tables import build_covariance_matrix

        return build_covariance_matrix(self.fit)

    def get_wald_table(self) -> dict[str, Array]:
        """Return the test of each whole term's coefficients being 0: ``term``, ``df``, ``statistic`` and ``p_value``.

        The statistic is F for a linear model's least squares, and otherwise chi-squared. In an additive model, a pair
        that the data selected has no p-value.
        """
        from schuss.inference.tables import build_wald_table

        predictor = self._state.predictor
        return build_wald_table(predictor.encoder, predictor.fit)

    def predict_interval(self, data: InputData, confidence: float = 0.95, **options: Any) -> dict[str, Array]:
        """Return each row's ``prediction``, and the ``lower`` and ``upper`` confidence limits of its mean.

        They are not limits for a new observation. For two classes they are the second's probability, and for more
        they have a column for each class. The limits are NaN where they depend on a coefficient without an estimate.
        """
        from schuss.model.intervals import concatenate_intervals, iterate_intervals

        predictor = self._state.predictor
        intervals = [chunk.interval for chunk in iterate_intervals(predictor, data, confidence, options)]
        return concatenate_intervals(intervals, len(predictor.fit.intercept))

    def interval_chunks(
        self,
        data: InputData,
        confidence: float = 0.95,
        *,
        keep: Sequence[str] = (),
        keep_types: bool = False,
        **options: Any,
    ) -> Iterator["IntervalBatch"]:
        """Like `score_chunks`, but each chunk also has the columns of `predict_interval`, in the scores' shape."""
        from schuss.model.intervals import iterate_intervals

        keep = list(map(TypedName, keep)) if keep_types else keep
        return iterate_intervals(self._state.predictor, data, confidence, options, keep)

    def explain_predictions(self, data: InputData, *, center: bool = True, **options: Any) -> dict[str, Array]:
        """Split each row's score into the contribution of each source column or pair.

        Parameters
        ----------
        center
            Whether a contribution is relative to its mean over the training rows, so that ``"(intercept)"`` is the
            mean score without any offset. Otherwise that is `intercept`.

        Returns
        -------
        dict
            ``"(intercept)"``, each column or pair, and any ``"(offset)"``. Each has the shape of `decision_function`,
            and they sum to it.

        Examples
        --------
        >>> import schuss
        >>> model = schuss.train([[1], [2], [6]], [3, 5, 13])
        >>> {name: column.round(6) for name, column in model.explain_predictions([[4]]).items()}
        {'(intercept)': array([7.]), 'x0': array([2.])}
        """
        from schuss.model.explanation.contributions import concatenate_contributions, explain_batches  # imports SciPy

        check_has_terms(self.family, "explain_predictions")
        check_value("center", center, FLAG)
        return concatenate_contributions(list(explain_batches(self._state.predictor, data, options, center=center)))

    def get_term_table(self) -> dict[str, Array]:
        """Return the columns ``term``, ``importance`` and ``edf``, with the most important column or pair first.

        The importance is the standard deviation of the term's contribution over the training rows, and ``edf`` its
        effective degrees of freedom.
        """
        check_has_terms(self.family, "get_term_table")
        predictor = self._state.predictor
        return build_term_table(predictor.encoder, predictor.fit)

    def transform(self, data: InputData, **options: Any) -> ForeignArray:
        """Return the design matrix, with a column for each of `feature_names`: an array, or a SciPy CSR array.

        An unseen level is spread over the training levels by their frequency, which gives it their mean coefficient.
        """
        from schuss.model.explanation.contributions import transform_rows  # imports SciPy

        return transform_rows(self._state.predictor, data, options)

    def plot_terms(self, terms: str | Sequence[str] | None = None, *, top: int = 12, ax: "AxesLike" = None) -> "Figure":
        """Return a Matplotlib figure of each term's curve, levels or heat map, with intervals and the data's density.

        It shows the ``terms`` of `get_term_table` that are named, or else the ``top`` most important. ``ax`` may give
        the axes to draw in, one for each panel; a date has a panel for its trend and for each calendar field.
        """
        from schuss.model.explanation.shapes import plot_terms  # imports Matplotlib

        check_has_terms(self.family, "plot_terms")
        predictor, training_sample, _ = self._state
        return plot_terms(predictor.encoder, predictor.fit, training_sample, terms, top, ax)

    def plot(
        self,
        data: InputData = None,
        target: VectorArgument = None,
        *,
        label: str = "given",
        ax: "AxesLike" = None,
        **options: Any,
    ) -> "Figure":
        """Return a Matplotlib figure: the learning curve, the largest effects, and predicted against actual values.

        The last panel shows ``data``, which its title calls the ``label`` rows, or else a sample of the training rows.
        That is never saved, so without ``data`` a model that was loaded or updated lacks this panel. ``ax`` may give
        the axes to draw in, one for each panel.
        """
        from schuss.model.report.overview import plot_model, sample_predictions  # imports Matplotlib

        check_value("label", label, TEXT)
        predictor, training_sample, validation_metrics = self._state
        encoder = predictor.encoder
        fit = predictor.fit
        sample = None
        if data is not None:
            batches = predictor.score_rows(data, options, labeled=True, target=target)
            sample = sample_predictions(encoder, fit, ((batch.block, scores) for batch, scores in batches), label)
        elif training_sample is not None:
            sample = sample_predictions(encoder, fit, [(training_sample, predictor.score_block(training_sample))], "")
            description = diagnostics.describe_training_sample(training_sample, fit)
            sample = sample._replace(sample_description=description, total_description=description)
        return plot_model(self.family, encoder, fit, validation_metrics, sample, ax)

    def save_report(
        self,
        path: archive.FilePath,
        data: InputData = None,
        target: VectorArgument = None,
        *,
        weight: VectorArgument = None,
        label: str = "given",
        **options: Any,
    ) -> None:
        """Write one self-contained HTML file: what was fitted, metrics, calibration, terms, and actual by column.

        Parameters
        ----------
        data, target, weight
            Labeled rows as for `evaluate`, ideally held out. They are read twice, in bounded memory. Without them the
            report has the `validation_metrics`, and plots any sample of training rows that is in memory.
        label
            What the report calls those rows, such as ``"test"``.
        """
        from schuss.model.report.page import Report  # imports Matplotlib

        check_value("label", label, TEXT)
        with archive.write_atomically(path) as file:
            document = Report(self.family, *self._state).render_html(data, target, weight, label, options)
            file.write(document.encode())

    def explain_chunks(
        self, data: InputData, *, keep: Sequence[str] = (), keep_types: bool = False, **options: Any
    ) -> "Iterator[ExplainedBatch]":
        """Yield what `score_chunks` does, and for each chunk the contributions by name, of shape (rows, outputs)."""
        from schuss.model.explanation.contributions import explain_batches  # imports SciPy

        check_has_terms(self.family, "explain_predictions")
        keep = list(map(TypedName, keep)) if keep_types else keep
        return explain_batches(self._state.predictor, data, options, keep=keep)

    def to_onnx(self, path: archive.FilePath | None = None, *, float32: bool = False) -> "ModelProto":
        """Return the model as an ONNX graph that takes the original columns, and save it if given a ``path``.

        Numeric inputs and outputs are float64 unless ``float32``. Dates, free text and hashed columns are unsupported.
        """
        from schuss.model.onnx_export import build_onnx_model  # imports ONNX

        predictor = self._state.predictor
        onnx_model = build_onnx_model(predictor.encoder, predictor.fit, float32)
        if path is not None:
            with archive.write_atomically(path) as file:
                file.write(onnx_model.SerializeToString())
        return onnx_model

    def save(self, path: archive.FilePath, *, overwrite: bool = False) -> None:
        """Write the model to a file that `schuss.load` reads. An existing file is replaced atomically.

        Raises
        ------
        ModelFileError
            If this model was updated since it loaded or saved ``path``, and another writer has changed that file in
            the meantime. ``overwrite`` discards the other writer's change instead.
        """
        from schuss.model.serialization import SavedModel, write_model

        with self._file_versions.guard_save(path, overwrite):
            predictor, _, validation_metrics = self._state
            write_model(path, SavedModel(predictor.encoder, predictor.fit, validation_metrics))

    @classmethod
    def load(cls, path: archive.FilePath) -> Self:
        """Read a file that `save` wrote. No code in it is run; an invalid or newer one raises `ModelFileError`."""
        from schuss.model.serialization import read_model

        checksum = read_checksum(path)  # first, so that a concurrent save cannot go unnoticed
        saved = read_model(path)
        model = cls(saved.encoder, saved.fit, validation_metrics=saved.validation_metrics)
        model._file_versions.record_version(path, checksum)
        return model


def _compute_scores(predictor: Predictor, data: InputData, options: dict[str, Any]) -> Array:
    """Return the scores of all rows, of shape (rows, outputs)."""
    if not options and (scores := predictor.score_raw_matrix(data)) is not None:
        return scores
    batch_scores = [scores for _, scores in predictor.score_rows(data, options)]
    if len(batch_scores) == 1:
        return batch_scores[0]
    return np.concatenate([np.empty((0, len(predictor.fit.intercept))), *batch_scores])
