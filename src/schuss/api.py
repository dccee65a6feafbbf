"""The public functions: `train`, `minimize`, `check_gradient` and `load`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from schuss.additive.options import check_additive_options
from schuss.archive import FilePath
from schuss.cluster import connect_cluster, open_distributed_training_data
from schuss.errors import DataError, HugeColumnError
from schuss.features.constraints import resolve_constraints
from schuss.features.datasets import DatasetContext, open_training_data
from schuss.formulas.loss_selection import infer_task
from schuss.inference.eligibility import resolve_inference_settings
from schuss.model.diagnostics import sample_training_rows
from schuss.model.model import Model
from schuss.model.validation import compute_validation_metrics, open_validation
from schuss.network.defaults import check_network_options, resolve_split_validation, resolve_validation
from schuss.options import FLAG, Settings, check_option, check_value
from schuss.splitting.holdout import open_holdout
from schuss.training.checkpoint import restore_defaults_version

if TYPE_CHECKING:
    from schuss.functions.gradient_check import GradientCheck
    from schuss.functions.result import Result


def train(data: Any, target: Any = None, **options: Any) -> Model:
    """Train a model. By default it selects a solver, and stops once a certificate shows convergence.

    ``model`` is "linear", "additive" or "mlp". The linear objective is
    ``sum(weight * loss) / sum(weight) + alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) / 2 * |w|^2)``.

    Parameters
    ----------
    data
        A path, a list of paths, a data frame, an array or a SciPy sparse matrix.
    target
        A column's name, or an array.
    **options
        Any of `schuss.options.Settings`, such as ``loss``, ``alpha``, ``optimizer`` or ``learning_rate``.
        ``validation`` is a fraction, a table with the target's column, or a pair ``(data, target)``.

    Raises
    ------
    DataError, OptionError
        If the data or an option cannot be used.
    DivergenceError
        If a given learning rate is too large.

    Examples
    --------
    >>> import schuss
    >>> model = schuss.train([[1], [2], [4]], [3, 5, 9])
    >>> model.coef.round(6), round(model.intercept, 6), model.converged
    (array([2.]), 1.0, True)
    """
    settings = resolve_inference_settings(Settings.parse(options))
    check_network_options(settings, settings.model)
    settings = resolve_split_validation(settings)
    check_additive_options(settings, settings.model)
    with (
        connect_cluster(restore_defaults_version(settings)) as settings,
        open_holdout(data, target, settings) as (data, target, settings),
        _open_dataset(data, target, settings) as (encoder, source),
        open_validation(encoder, settings) as validation_set,
    ):
        from schuss.training.fit import fit_linear_model

        validation = validation_set.source if validation_set else None
        try:
            if settings.model == "mlp":
                from schuss.network.fit import fit_network

                settings = resolve_validation(settings, source)
                result = fit_network(source, settings, encoder, validation=validation)
            elif settings.model == "additive":
                from schuss.additive.fit import fit_additive_model

                encoder, result = fit_additive_model(source, settings, encoder, validation=validation)
                if settings.covariance is not None:
                    from schuss.inference.additive.estimation import attach_additive_inference

                    result = attach_additive_inference(source, settings, encoder, result)
            elif settings.covariance is not None:
                from schuss.inference.estimation import fit_with_inference

                result = fit_with_inference(source, settings, encoder, validation=validation)
            else:
                result = fit_linear_model(
                    source,
                    settings,
                    encoder.classes,
                    validation=validation,
                    get_feature_names=lambda: encoder.feature_names,
                    constraints=resolve_constraints(encoder, settings),
                )
        except HugeColumnError as error:
            raise HugeColumnError(encoder.feature_names[int(error.column)]) from None
        sample = sample_training_rows(source, result) if settings.cluster is None else None
        metrics = compute_validation_metrics(encoder, result, settings, source, validation_set)
        return Model(encoder, result, sample, metrics)


def _open_dataset(data: object, target: object, settings: Settings) -> DatasetContext:
    """Fit the encoder and provide the encoded rows, in this process or on the workers of ``settings.cluster``."""
    open_data = open_training_data if settings.cluster is None else open_distributed_training_data
    return open_data(data, target, settings, infer_task(settings))


def minimize(
    gradient: Callable[..., Any],
    theta0: Any,
    data: Any = (),
    loss: Callable[..., Any] | None = None,
    *,
    check_gradient: bool = False,
    **options: Any,
) -> "Result":
    """Minimize any differentiable function with a first-order optimizer, by default Adam.

    Parameters
    ----------
    gradient
        ``gradient(theta, *batch)`` returns the batch's mean gradient, in the structure of ``theta``.
    theta0
        The initial parameters: an array of any shape, or nested lists and dicts of arrays. They are not modified.
    data
        A tuple of arrays with one row per example, which are split into batches. Without any, an epoch is one step.
    loss
        ``loss(theta, *batch)`` returns the batch's mean loss, for the history, validation and backtracking.
    check_gradient
        First run `schuss.check_gradient`, and raise `DataError` if it fails.
    **options
        ``optimizer``, ``learning_rate``, ``warmup_steps``, ``max_gradient_norm``, ``weight_decay``, ``batch_size``,
        ``epochs``, ``gradient_tol``, ``patience``, ``shuffle``, ``seed``, ``average``, ``monitor``, ``callback`` and
        ``progress``, as for `train`. ``validation`` is a fraction of the rows, or arrays like ``data``.

    Examples
    --------
    >>> import schuss
    >>> result = schuss.minimize(lambda x: 2 * (x - 3), [0.0], optimizer="gd", learning_rate=0.25)
    >>> result.params
    array([3.])
    """
    from schuss.functions import arguments
    from schuss.functions.gradient_check import run_gradient_check
    from schuss.functions.minimize import minimize_function

    arguments.check_option_names(options, arguments.OPTIONS, "minimize")
    check_value("check_gradient", check_gradient, FLAG)
    optimizer = options.get("optimizer", "auto")
    if isinstance(optimizer, str) and optimizer == "auto":
        options["optimizer"] = "gd" if options.get("learning_rate") == "backtracking" else "adam"
    settings = Settings.parse(options)
    operator, initial_params = arguments.build_operator(gradient, theta0, data, loss)
    if check_gradient and not (check := run_gradient_check(operator, initial_params, settings.seed)):
        raise DataError(f"{check} Both functions must return the batch's mean.")
    operator, validation = arguments.split_validation(operator, settings)
    result, _ = minimize_function(operator, initial_params, settings, validation)
    return result


def check_gradient(
    gradient: Callable[..., Any], theta0: Any, data: Any = (), loss: Callable[..., Any] | None = None, *, seed: int = 0
) -> "GradientCheck":
    """Compare ``gradient`` at ``theta0`` with central finite differences of ``loss``, on up to 64 random rows.

    The arguments are those of `minimize`. Each array is checked at up to 32 elements and along a random direction.
    Choose a random ``theta0``: at zeros, many wrong terms vanish.

    Returns
    -------
    GradientCheck
        True if the two agree. Its text names the worst element of each array where they do not.

    Examples
    --------
    >>> import schuss
    >>> schuss.check_gradient(lambda x: x, [3.0], loss=lambda x: x**2)
    The gradient does not match finite differences of the loss: for theta[0] it is 3, and they give 6.
    """
    from schuss.functions.arguments import build_operator
    from schuss.functions.gradient_check import run_gradient_check

    check_option("seed", seed)
    return run_gradient_check(*build_operator(gradient, theta0, data, loss), seed)


def load(path: FilePath) -> Model:
    """Read a model that `Model.save` wrote. No code in the file is run.

    Raises
    ------
    ModelFileError
        If the file is damaged, or was written by a newer schuss.
    """
    return Model.load(path)
