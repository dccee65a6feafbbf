"""`compare`: run every combination of some options, on rows that are read and encoded once."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from schuss.backends.selection import open_executor
from schuss.errors import OptionError, format_option
from schuss.experiments.comparison import Comparison
from schuss.experiments.dispatch import accept_function
from schuss.experiments.grid import GridPoint, expand_grid, format_formula, make_run_labels
from schuss.experiments.in_memory import check_family, get_in_memory_block
from schuss.experiments.options import COMPARE_OPTIONS, check_supported_options
from schuss.experiments.recording import ignore_convergence_warnings
from schuss.experiments.run_table import build_run_table
from schuss.experiments.series import RunHistory
from schuss.experiments.studies.base import Run, Study
from schuss.experiments.studies.function import FunctionStudy
from schuss.experiments.studies.linear import LinearStudy
from schuss.experiments.studies.network import NetworkStudy
from schuss.features.constraints import resolve_constraints
from schuss.features.datasets import open_training_data
from schuss.features.encoder import Encoder
from schuss.features.matrices import InputData
from schuss.features.targets import Task, VectorArgument
from schuss.formulas.loss_selection import infer_task
from schuss.formulas.schedules import Schedule
from schuss.functions import arguments
from schuss.model.validation import open_validation
from schuss.network.construction import NetworkSetup, prepare_first_fit
from schuss.options import POSITIVE_INTEGER, Settings, check_value, get_option_names
from schuss.problem.construction import build_problem
from schuss.solvers.config import SolverConfig
from schuss.training.fit import build_holdouts, build_validation_problem, count_outputs
from schuss.training.hyperparameters import estimate_hyperparameters

FUNCTION_OPTIONS = [name for name in arguments.OPTIONS if name != "callback"]


def _compare_function(
    gradient: Callable[..., Any],
    theta0: Any,
    data: Any = (),
    loss: Callable[..., Any] | None = None,
    *,
    tail_epochs: int | None = None,
    **options: Any,
) -> Comparison:
    """Do what `compare` does, for the arguments of `schuss.minimize`."""
    arguments.check_option_names(options, FUNCTION_OPTIONS, "compare on a function")
    check_value("tail_epochs", tail_epochs, POSITIVE_INTEGER, (None,))
    operator, initial_params = arguments.build_operator(gradient, theta0, data, loss)
    # Without rows there are no batches, so SGD is GD.
    points = expand_grid(options, ["gd", "sgd" if operator.data else "momentum", "adam"])
    if any(SolverConfig.from_settings(point.settings, None).optimizer is None for point in points):
        raise OptionError(f"On a function, {format_option('optimizer')} must name one, such as 'adam', not 'auto'.")
    study = FunctionStudy(operator, initial_params, _select_data_settings(points))
    subject = f"{study.row_count:,} rows" if operator.data else "a function"
    return _run_grid(points, {"": study}, f"{subject}, with {initial_params.size:,} parameters", tail_epochs)


@accept_function(_compare_function)
def compare(
    data: InputData, target: VectorArgument = None, *, tail_epochs: int | None = None, **options: Any
) -> Comparison:
    """Run every combination of the options that are given as lists, from the same start and with the same seed.

    The exact loss and gradient are computed after each epoch, and excluded from ``seconds``. GD takes the full batch
    and ``"auto"`` chooses its own steps, so each runs once for all the values that do not apply to it. A run that
    diverges reports that in its row. With a list of seeds, plots and the printed table average over them.

    ``compare(gradient, theta0, data, loss, **options)`` does the same for the arguments of `schuss.minimize`.

    Parameters
    ----------
    data, target, **options
        As for `schuss.train`. ``model`` and the options of the network, the objective, the optimizer and stopping may
        be lists, except those that describe rows, such as ``weight``. Several ``hidden_sizes`` are a list of lists.
        ``optimizer`` is ``"sgd"``; with no list at all, GD, SGD and Adam.
    tail_epochs
        The number of final epochs that ``tail_loss`` averages. By default, a fifth of each run's.

    Returns
    -------
    Comparison
        Its ``table`` has a row for each run: the options, ``loss``, ``tail_loss``, ``gradient_norm``, ``epochs``,
        ``updates``, ``rows_read``, ``seconds`` and ``stop_reason``.

    Examples
    --------
    >>> import schuss
    >>> result = schuss.compare([[1], [2], [4]], [3, 5, 8], optimizer="gd", learning_rate=[0.1, 10], epochs=50)
    >>> result.table["loss"].round(4), result.table["stop_reason"][1]
    (array([0.0056,    inf]), 'diverged in epoch 6')
    """
    check_supported_options(options, COMPARE_OPTIONS, "compare")
    check_value("tail_epochs", tail_epochs, POSITIVE_INTEGER, (None,))
    points = expand_grid(options, ["gd", "sgd", "adam"])
    for point in points:
        check_family(point.settings, "compare")
    with ignore_convergence_warnings(), _open_data(data, target, points) as (encoder, create_study):
        studies: dict[str, Study] = {}
        for point in points:
            if (objective_key := _describe_objective_options(point)) not in studies:
                studies[objective_key] = create_study(point.settings)
        subject = f"{studies[objective_key].row_count:,} rows, predicting {encoder.target_name}"
        return _run_grid(points, studies, subject, tail_epochs)


def _run_grid(
    points: Sequence[GridPoint], studies: dict[str, Study], subject: str, tail_epochs: int | None
) -> Comparison:
    """Run each point in its study. The keys of ``studies`` are results of `_describe_objective_options`."""
    runs = [studies[_describe_objective_options(point)].run_optimizer(point.settings) for point in points]
    labels = make_run_labels([point.display_options for point in points])
    histories = [
        RunHistory(label, run.history, run.stop_reason is None, run.path, point.display_options)
        for label, run, point in zip(labels, runs, points, strict=True)
    ]
    notes = [
        f"With {key}, the loss {study.describe_loss()}" if key else f"The loss {study.describe_loss()}"
        for key, study in studies.items()
    ]
    table = build_run_table(points, runs, tail_epochs)
    if "tail_loss" in table:
        epochs = f"{tail_epochs:,}" if tail_epochs else "fifth of a run's"
        notes.append(f"tail_loss is the mean loss over the last {epochs} epochs.")
    notes += _describe_automatic_rates(points, runs, labels)
    title = f"{len(runs)} {'run' if len(runs) == 1 else 'runs'} on {subject}"
    study, *other_studies = studies.values()
    if other_studies:
        return Comparison(title, table, notes, histories, minimum=None, surface=None)
    return Comparison(title, table, notes, histories, study.minimum, study.compute_surface(runs))


def _select_data_settings(points: Sequence[GridPoint]) -> Settings:
    """Return settings for reading the data, which all runs share. A ``patience`` checks for validation rows too."""
    return max((point.settings for point in points), key=lambda settings: settings.patience or 0)


@contextlib.contextmanager
def _open_data(
    data: InputData, target: VectorArgument, points: Sequence[GridPoint]
) -> Iterator[tuple[Encoder, Callable[[Settings], Study]]]:
    """Read the rows, and yield their encoder and a function that builds a `Study` on them."""
    settings = _select_data_settings(points)
    with contextlib.ExitStack() as stack:
        encoder, source = stack.enter_context(open_training_data(data, target, settings, _infer_common_task(points)))
        output_count = count_outputs(encoder.classes)
        validation_set = stack.enter_context(open_validation(encoder, settings))
        validation_executor = None
        if validation_set is not None:
            validation_executor = stack.enter_context(open_executor(validation_set.source, settings, output_count))
        holdouts = build_holdouts(settings, validation_set.source if validation_set else None)
        executor = stack.enter_context(open_executor(source, settings, output_count))

        def prepare_network(run_settings: Settings) -> NetworkSetup:
            return prepare_first_fit(executor, run_settings, encoder, holdouts)

        def create_study(run_settings: Settings) -> Study:
            if run_settings.model == "mlp":
                base = prepare_network(run_settings).problem.base
                return NetworkStudy(
                    base, build_validation_problem(base, holdouts, validation_executor), prepare_network
                )
            constraints = resolve_constraints(encoder, run_settings)
            problem = build_problem(executor, run_settings, encoder.classes, holdouts, constraints=constraints)
            problem, _ = estimate_hyperparameters(problem, run_settings)
            validation_problem = build_validation_problem(problem, holdouts, validation_executor)
            block = get_in_memory_block(source, run_settings)
            return LinearStudy(problem, validation_problem, block, run_settings, lambda: encoder.feature_names)

        yield encoder, create_study


def _infer_common_task(points: Sequence[GridPoint]) -> Task:
    tasks: set[Task] = {infer_task(point.settings) for point in points} - {"auto"}
    if len(tasks) > 1:
        raise OptionError("The losses of one comparison must be all for classification or all for regression.")
    return tasks.pop() if tasks else "auto"


def _describe_objective_options(point: GridPoint) -> str:
    """Return the objective's options that vary between runs, such as "loss mse, alpha 0.1"."""
    options = point.display_options
    return ", ".join(f"{name} {options[name]}" for name in ("model", *get_option_names("objective")) if name in options)


def _describe_automatic_rates(points: Sequence[GridPoint], runs: Sequence[Run], labels: Sequence[str]) -> Iterator[str]:
    """Yield a note on each schedule that an automatic learning rate resolved to."""
    labels_by_schedule = collections.defaultdict(list)
    for point, run, label in zip(points, runs, labels, strict=True):
        is_automatic = point.display_options["learning_rate"] == "auto"
        if is_automatic and isinstance(run.schedule, Schedule):
            labels_by_schedule[format_formula(run.schedule)].append(label)
    for schedule, (first_label, *other_labels) in labels_by_schedule.items():
        others = f" and {len(other_labels)} more" if other_labels else ""
        yield f"The learning rate auto was {schedule} for {first_label}{others}."
